"""The kept replies of second models, by digests of the input and the model. None holds a text."""

from collections.abc import Iterable, Mapping

from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal


def kept(journal: Journal, model: str, contents: Iterable[str]) -> dict[str, int]:
    """The class that `model` has named for each of these inputs that it was asked about."""
    if not journal.exists():
        return {}
    with journal.database.reading() as connection:
        rows = connection.execute(
            f"SELECT content, label FROM replies WHERE model = ? AND content IN {LISTED}",
            (model, listed(contents)),
        ).fetchall()
        labels = journal.translation(connection).outward([label for _, label in rows])
    return dict(zip((content for content, _ in rows), labels.tolist(), strict=True))


def keep(journal: Journal, model: str, replies: Mapping[str, int]) -> None:
    """Where another process has kept a reply meanwhile, that one stays."""
    with journal.database.writing(durable=False) as connection:
        labels = journal.translation(connection, writing=True).inward([*replies.values()])
        connection.executemany(
            "INSERT INTO replies (content, model, label) VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            [(x, model, label) for x, label in zip(replies, labels.tolist(), strict=True)],
        )


def link(journal: Journal, numbers: Iterable[int], contents: Iterable[str]) -> None:
    """Notes the records of these inputs, so that erasing one deletes the replies about it."""
    with journal.database.writing(durable=False) as connection:
        query = "UPDATE replies SET number = ? WHERE content = ?"
        connection.executemany(query, zip(numbers, contents, strict=True))
        # A record that has made room for newer ones can no longer be erased, so its replies go too.
        connection.execute("DELETE FROM replies WHERE number < (SELECT min(number) FROM records)")
