"""The spec, and inferring one."""
