apiVersion: 1
providers: [{name: rlsys, type: file, options: {path: /etc/grafana/dashboards}}]
