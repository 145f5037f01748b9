"""`trainer k8s`: a pipeline's command as a Kubernetes Job."""
