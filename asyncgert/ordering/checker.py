"""Judges the order of a device's operations, from the side."""

from __future__ import annotations

from asyncgert.hooks import Observer
from asyncgert.ordering.findings import Finding


class Checker(Observer):
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.warnings: list[Finding] = []

    def report(self, finding: Finding) -> Finding:
        if all(finding.key != known.key for known in self.findings):
            self.findings.append(finding)
        return finding
