"""The overlays, as kustomize builds them."""

import yaml

from tests.deploy.programs import ROOT, run


class Overlay:
    def __init__(self, name):
        self.name = name
        self.objects = list(yaml.safe_load_all(run("kubectl", "kustomize", self.folder).stdout))
        self.service = self.only("RayService")["spec"]
        self.cluster = self.service["rayClusterConfig"]
        self.head = self.cluster["headGroupSpec"]
        (self.workers,) = self.cluster["workerGroupSpecs"]
        self.templates = [self.head["template"], self.workers["template"]]
        self.serve = yaml.safe_load(self.service["serveConfigV2"])
        (self.application,) = self.serve["applications"]

    @property
    def folder(self):
        return ROOT / "k8s" / self.name

    def only(self, kind):
        (found,) = (item for item in self.objects if item["kind"] == kind)
        return found


def container(template):
    (found,) = template["spec"]["containers"]
    return found


def variables(template):
    return {item["name"]: item for item in container(template)["env"]}
