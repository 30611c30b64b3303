"""One file for each rule that edits a row before the draw."""
