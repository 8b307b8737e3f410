"""What the report shows, as numbers. `bimpala.viz.write_report` turns them into a page."""
