"""The Spack recipe of gpucomm, for Spack 1.x."""

import os
from typing import TYPE_CHECKING, Dict, Iterable, List, Optional

from spack.package import (
    InstallError,
    NoLibrariesError,
    conflicts,
    depends_on,
    find_libraries,
    install,
    mkdirp,
    requires,
    set_executable,
    variant,
    version,
    which,
)
from spack_repo.builtin.build_systems.generic import Package

if TYPE_CHECKING:
    from spack.package import EnvironmentModifications, Prefix, Spec

# The build tag that each choice sets.
TAGS = {
    "~cuda": "nocuda",
    "~mpi": "nompi",
    "~nccl": "nonccl",
    "mpi_gpu_aware=all": "gpuaware_all",
    "mpi_gpu_aware=no_reduce_ops": "gpuaware_no_reduce_ops",
    "mpi_gpu_aware=no": "gpuaware_no",
}

# For each library that is loaded at run time: its file names, its setting, and the Go variable
# that holds the setting's default.
LIBRARIES = {
    "mpi": (["libmpi.so", "libmpich.so", "libmpi_ibm.so"], "GPUCOMM_MPI_LIBRARY", "MPILibrary"),
    "nccl": (["libnccl.so"], "GPUCOMM_NCCL_LIBRARY", "NCCLLibrary"),
}
DEFAULTS = "github.com/gpucomm/gpucomm/internal/buildtags"


def find_shared_library(provider: "Spec", file_names: List[str]) -> Optional[str]:
    """Return the path of one of file_names in provider, or None to leave the search to run time."""

    def select_path(paths: Iterable[str]) -> Optional[str]:
        return next((path for path in paths if os.path.basename(path) in file_names), None)

    def search_directory(root: str) -> Optional[str]:
        stems = [os.path.splitext(name)[0] for name in file_names]
        return select_path(find_libraries(stems, root=root, recursive=True))

    if provider.name == "nvhpc":
        # Its prefix holds several MPIs, and comm_libs/mpi is the one on its PATH. If that has only
        # wrappers, which choose an MPI by the driver's version, gpucomm follows the launcher.
        sdk = os.path.join(provider.prefix, f"Linux_{provider.target.family}")
        return search_directory(os.path.join(sdk, str(provider.version), "comm_libs/mpi/lib"))
    try:
        path = select_path(provider.libs)
    except NoLibrariesError:  # the recipe has no libs attribute, as spectrum-mpi's
        path = None
    path = path or search_directory(provider.prefix)
    if path is None:
        raise InstallError(
            f"gpucomm needs {provider.name} as a shared library: "
            f"{provider.prefix} has no {' or '.join(file_names)}"
        )
    return path


class Gpucomm(Package):
    """GPU-aware communication for Go: collectives and messages on device and host memory,
    over shared memory, MPI and NCCL."""

    homepage = "https://github.com/gpucomm/gpucomm"
    git = "https://github.com/gpucomm/gpucomm.git"

    version("main", branch="main")

    # Sticky, or the concretizer would get round a conflict by dropping the GPUs or MPI unasked.
    variant("cuda", default=True, sticky=True, description="Use NVIDIA GPUs")
    variant("mpi", default=True, sticky=True, description="Run under mpirun, and across nodes")
    variant("nccl", default=False, description="Offer NCCL as a transport")
    variant(
        "mpi_gpu_aware",
        default="auto",
        values=("auto", "all", "no_reduce_ops", "no"),
        multi=False,
        description="Which operations pass device pointers on; the others are staged on the host",
    )

    # +cuda needs neither the toolkit nor a C compiler: the driver is loaded at run time.
    depends_on("go@1.27:", type="build")
    depends_on("mpi@3:", when="+mpi", type=("build", "link", "run"))
    depends_on("nccl@2.14:", when="+nccl")
    # NCCL's recipe has no default cuda_arch. The second alternative supplies one, and applies only
    # if neither an installed NCCL nor the user does.
    requires("^nccl", "^nccl cuda_arch=80,90", policy="any_of", when="+nccl")

    for platform in ("darwin", "freebsd", "windows"):
        conflicts(f"platform={platform}", msg="gpucomm runs on Linux only")
    conflicts("+nccl", when="~cuda", msg="NCCL needs +cuda")
    conflicts("^openmpi@:3", when="+mpi", msg="gpucomm needs Open MPI 4 or later")
    for open_mpi in ("openmpi", "fujitsu-mpi", "hpcx-mpi", "nvhpc", "spectrum-mpi"):
        conflicts(
            f"^[virtuals=mpi] {open_mpi}",
            when="+mpi mpi_gpu_aware=all",
            msg="Open MPI crashes on device pointers in reductions: "
            "use mpi_gpu_aware=no_reduce_ops",
        )
    for awareness in ("all", "no_reduce_ops"):
        condition = f"+cuda+mpi mpi_gpu_aware={awareness}"
        reason = f"mpi_gpu_aware={awareness} passes device pointers to MPI"
        for provider in ("openmpi", "mpich", "mvapich-plus"):
            # With the conflict alone, the concretizer would choose a provider with no such variant.
            depends_on(f"{provider}+cuda", when=f"{condition} ^[virtuals=mpi] {provider}")
            conflicts(
                f"^[virtuals=mpi] {provider}~cuda",
                when=condition,
                msg=f"{reason}: use {provider}+cuda, or mpi_gpu_aware=auto",
            )
        for provider in ("mvapich", "mvapich2"):  # which Spack cannot build with CUDA
            conflicts(
                f"^[virtuals=mpi] {provider}",
                when=condition,
                msg=f"{reason}: use mvapich-plus+cuda, or mpi_gpu_aware=auto",
            )

    sanity_check_is_file = ["bin/gpucomm"]

    @property
    def go_tags(self) -> List[str]:
        """The build tags of the variants. A dependent that passes -tags adds these to its own."""
        return [tag for choice, tag in TAGS.items() if self.spec.satisfies(choice)]

    @property
    def go_ldflags(self) -> List[str]:
        """The linker flags that make the libraries' paths the defaults of their settings."""
        paths = self._find_libraries()
        return [f"-X={DEFAULTS}.{LIBRARIES[name][2]}={path}" for name, path in paths.items()]

    @property
    def _toolexec_path(self) -> str:
        return os.path.join(self.prefix.libexec, "gpucomm", "go-toolexec")

    def _find_libraries(self) -> Dict[str, str]:
        paths = {
            name: find_shared_library(self.spec[name], file_names)
            for name, (file_names, _, _) in LIBRARIES.items()
            if self.spec.satisfies(f"+{name}")
        }
        return {name: path for name, path in paths.items() if path}

    def _export_go_flags(self, env: "EnvironmentModifications") -> None:
        if self.go_tags:
            env.append_flags("GOFLAGS", f"-tags={','.join(self.go_tags)}")
        if self.go_ldflags:
            env.append_flags("GOFLAGS", f"-toolexec={self._toolexec_path}")

    def _export_settings(self, env: "EnvironmentModifications") -> None:
        """A program's own -tags and -toolexec replace those in GOFLAGS, but not these."""
        awareness = self.spec.variants["mpi_gpu_aware"].value
        if awareness != "auto":  # which would undo a program's own gpuaware tag
            env.set("GPUCOMM_GPU_AWARE", awareness)
        for name, path in self._find_libraries().items():
            env.set(LIBRARIES[name][1], path)

    def setup_build_environment(self, env: "EnvironmentModifications") -> None:
        env.set("GOBIN", self.prefix.bin)
        env.set("GOPATH", os.path.join(self.stage.path, "go"))
        env.set("GOTOOLCHAIN", "local")
        env.set("CGO_ENABLED", "0")

    def install(self, spec: "Spec", prefix: "Prefix") -> None:
        # On the command line, so that no GOFLAGS of the installer's can replace them.
        which("go", required=True)(
            "install",
            "-modcacherw",
            "-trimpath",
            f"-tags={','.join(self.go_tags)}",
            f"-ldflags={' '.join(self.go_ldflags)}",
            "./cmd/gpucomm",
        )
        mkdirp(os.path.dirname(self._toolexec_path))
        install(os.path.join(self.package_dir, "go-toolexec"), self._toolexec_path)
        set_executable(self._toolexec_path)
        with open(f"{self._toolexec_path}.ldflags", "w", encoding="utf-8") as flags_file:
            flags_file.writelines(f"{flag}\n" for flag in self.go_ldflags)

    def setup_run_environment(self, env: "EnvironmentModifications") -> None:
        self._export_go_flags(env)
        self._export_settings(env)

    def setup_dependent_build_environment(
        self, env: "EnvironmentModifications", dependent_spec: "Spec"
    ) -> None:
        self._export_go_flags(env)
        self._export_settings(env)

    def setup_dependent_run_environment(
        self, env: "EnvironmentModifications", dependent_spec: "Spec"
    ) -> None:
        self._export_settings(env)
