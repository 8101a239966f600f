"""The `torch` back end: any network on any device, and the reference for the fused one."""
