"""What an app does with an image before any package runs: reading, resizing, tiling, and its placeholders."""
