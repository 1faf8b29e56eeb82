"""`make e2e`: the image and the chart on real kubelets. The tests know a cluster only as `cluster.Cluster`."""
