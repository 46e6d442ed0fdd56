"""How far a synthetic CT is from a real one."""
