"""How a group's calls run: the gate, their order, handles, blocks, switches and failures."""
