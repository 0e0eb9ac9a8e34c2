"""Images and videos in dataset rows: where they are, and how to read them without decoding more than is needed."""
