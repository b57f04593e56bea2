"""Running a model: traced graphs, their cache, and a writer and a runner for each format."""
