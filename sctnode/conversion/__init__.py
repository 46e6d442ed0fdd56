"""From MR stacks to a synthetic CT. No network, no database."""
