"""From a graph to torch.fx and a tree of layers. No other code makes fx nodes from a graph."""
