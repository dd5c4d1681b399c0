"""A package that depends on gpucomm. GPUCOMM_TEST_USER names the directory of its source."""

import os

from spack.package import depends_on, install_tree, run_after, run_before, version, which
from spack_repo.builtin.build_systems.go import GoPackage


class User(GoPackage):
    """One Go program: bin/user as GoPackage builds it, and two builds with flags of their own."""

    has_code = False

    version("1")

    depends_on("gpucomm")

    @run_before("build")  # type: ignore[untyped-decorator]
    def copy_source(self) -> None:
        install_tree(os.environ["GPUCOMM_TEST_USER"], self.stage.source_path)

    @run_after("install")  # type: ignore[untyped-decorator]
    def build_with_own_flags(self) -> None:
        gpucomm = self.spec["gpucomm"].package
        programs = {
            "own": ["-tags=own", "-toolexec="],
            "merged": [
                "-toolexec=",
                f"-tags={','.join(['own', *gpucomm.go_tags])}",
                f"-ldflags={' '.join(['-s', *gpucomm.go_ldflags])}",
            ],
        }
        go = which("go", required=True)
        for name, flags in programs.items():
            output = os.path.join(self.prefix.bin, name)
            go("build", "-C", self.stage.source_path, "-trimpath", *flags, "-o", output)
