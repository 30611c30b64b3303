rule_files:
  - alerts.yml

scrape_configs:
  # One page covers every replica. Scraping each pod would count them all several times.
  - job_name: dovetail
    scrape_interval: 15s
    static_configs:
      - targets: [dovetail-serve-svc.dovetail.svc:8000]
