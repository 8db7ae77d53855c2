"""The release. An editable install keeps in its metadata the one that it was installed at."""

VERSION = "0.9.0"
