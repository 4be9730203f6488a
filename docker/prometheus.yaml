global: {scrape_interval: 10s}
scrape_configs:
  - job_name: ray
    authorization: &token {type: Bearer, credentials_file: /run/secrets/ray_token}
    http_sd_configs: [{url: "http://head:8265/api/prometheus/sd", refresh_interval: 15s, authorization: *token}]
