"""A throwaway Prometheus that scrapes one dashboard."""

import json
from urllib.parse import urlsplit

import httpx

from tests.support.ports import free_port
from tests.support.programs import require_program
from tests.support.waiting import wait_until


class Prometheus:
    """Runs until the project ends. `rule_files` are paths of alert rules."""

    def __init__(self, project, dashboard_url, rule_files=()):
        targets = [{"targets": [urlsplit(dashboard_url).netloc]}]
        settings = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": list(map(str, rule_files)),
            "scrape_configs": [{"job_name": "queued", "static_configs": targets}],
        }
        config = project.write("prometheus.yml", json.dumps(settings))
        self.address = f"127.0.0.1:{free_port()}"
        project.spawn(
            f"--config.file={config}",
            f"--storage.tsdb.path={project.path / 'prometheus'}",
            f"--web.listen-address={self.address}",
            program=require_program("prometheus"),
        )
        wait_until(self._has_scraped, "Prometheus to scrape", timeout=90, interval=0.2)

    def query(self, expression):
        """The series that an expression gives now, each as its labels and its value."""
        reply = httpx.get(
            f"http://{self.address}/api/v1/query", params={"query": expression}, trust_env=False
        )
        found = reply.raise_for_status().json()["data"]["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def _has_scraped(self):
        try:
            return self.query("up == 1")
        except httpx.HTTPError:
            return False
