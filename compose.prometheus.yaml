global:
  scrape_interval: 5s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: trackyard
    # A service's name has an address for each of its containers.
    dns_sd_configs:
      - {names: [router], type: A, port: 8000, refresh_interval: 5s}
      - {names: [track, expert], type: A, port: 9000, refresh_interval: 5s}
