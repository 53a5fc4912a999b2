"""The journal of judged inputs, the queue that people review, and what is learnt from them."""
