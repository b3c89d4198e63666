"""Sphinx's settings."""

project = html_title = "weightline"
root_doc = "docs/index"
extensions = ["myst_parser"]

# A page must mean here what it means on a git host.
myst_heading_anchors = 6
myst_disable_syntax = ["myst_block_break", "myst_line_comment", "myst_role", "myst_target"]
smartquotes = False
highlight_language = "text"

suppress_warnings = [
    "misc.highlighting_failure",  # Such a block is shown as well as its lexer can.
]

html_theme = "furo"
html_copy_source = html_show_copyright = html_use_index = False
html_static_path = ["static"]
html_css_files = ["manual.css"]
