"""Google Kubernetes Engine: node pools, on clusters that scripts add."""
