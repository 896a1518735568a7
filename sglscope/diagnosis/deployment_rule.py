"""The base of the rules that judge a whole deployment."""

from sglscope.diagnosis.deployment import DeploymentObservation
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Rule, Verdict


class DeploymentRule(Rule, frozen=True):
    """Its findings have the deployment's name as their target. It runs after the rules on the servers."""

    needs = "nothing"

    def assess(self, deployment: DeploymentObservation) -> Verdict:
        raise NotImplementedError

    def detect(self, server: Observation) -> Verdict:
        return self.assess(server) if isinstance(server, DeploymentObservation) else None
