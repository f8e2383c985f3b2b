"""One record as terminal output, JSON, Markdown, HTML or JUnit."""
