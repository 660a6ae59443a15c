"""Print a constraints file for pip that holds each dependency, those of the extras too, at its lower bound."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    requirements = [Requirement(line) for group in groups for line in group]
    pins = {
        f"{requirement.name}=={bound.version}"
        for requirement in requirements
        for bound in requirement.specifier
        # The two CUDA extras need different releases of cuda-bindings.
        if bound.operator == ">=" and requirement.name != "cuda-bindings"
    }
    print(*sorted(pins), sep="\n")


if __name__ == "__main__":
    main()
