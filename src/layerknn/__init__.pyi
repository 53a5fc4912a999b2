from .audit.duplicates import find_duplicates as find_duplicates
from .audit.labels import audit_labels as audit_labels
from .core.classes import UNKNOWN as UNKNOWN
from .core.errors import Error as Error
from .core.neighbours import NeighborTable as NeighborTable
from .core.neighbours import decision_change as decision_change
from .core.neighbours import layer_uncertainty as layer_uncertainty
from .core.outputs import Activations as Activations
from .data.files import Files as Files
from .detector.assessment import Assessment as Assessment
from .detector.detector import Detector as Detector
from .models.answers import Answers as Answers
from .models.label_words import LabelWords as LabelWords
from .models.networks.capturer import capture as capture
from .models.options import ModelOptions as ModelOptions
from .monitor.clean import CleanResult as CleanResult
from .monitor.clean import clean as clean
from .monitor.monitor import Monitor as Monitor
from .repository import Repository as Repository
from .run import Run as Run
from .status.result import Status as Status
from .web.figures import plot_neighbors as plot_neighbors
from .web.figures import plot_trace as plot_trace
from .web.serving import serve_review as serve_review
from .web.status_page import write_status as write_status

__version__: str
