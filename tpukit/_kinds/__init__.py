"""Submit, observe and delete, for each kind of resource."""
