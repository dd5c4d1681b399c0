package matrix

import (
	"slices"
	"strings"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
)

// The transports besides the MPIs of mpitest. Tiered jobs run on two network namespaces.
const shm, tiered = comm.TransportSHM, mpitest.Clusters

var (
	awarenesses = []string{comm.AwareAuto, comm.AwareAll, comm.AwareNoReduceOps, comm.AwareNo}
	transports  = slices.Concat([]string{shm}, mpitest.Names(), []string{tiered})
)

// A build is a way to compile and run Go code. The tag purego leaves only the portable kernels.
type build struct {
	tags     []string
	env      []string
	flags    []string // of go build and go test
	emulator []string
}

var builds = map[string]build{
	"default": {},
	"race":    {flags: []string{"-race"}, env: []string{"GORACE=atexit_sleep_ms=0"}},
	"nocgo":   {env: []string{"CGO_ENABLED=0"}, tags: []string{"nonccl"}},
	"nocuda":  {tags: []string{"nocuda"}},
	"nompi":   {tags: []string{"nompi", "purego"}},
	"arm64": {
		// With GLib's slice allocator, the child of a fork can deadlock in QEMU.
		env:      []string{"GOARCH=arm64", "CGO_ENABLED=0", "CC=aarch64-linux-gnu-gcc", "G_SLICE=always-malloc"},
		emulator: []string{"qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"},
	},
}

// A source is how the awareness is set, in the words of gpucomm info.
type source string

const unset, byVariable, byTag source = "default", "environment", "build tag"

// A point has one value of each axis.
type point struct {
	build, awareness string
	source           source
	transport        string
	// mpis are those whose tests run, on one node and tiered.
	mpis []string
}

// suites are the points that run all tests. They share the values out, so that each comes up once.
// The awareness all goes with shm, since Join refuses it under an MPI without CUDA.
var suites = []point{
	{"default", comm.AwareAuto, unset, tiered, []string{mpitest.OpenMPI5}},
	{"race", comm.AwareNoReduceOps, byVariable, mpitest.MPICH5, []string{mpitest.MPICH5}},
	// Some tests give one of these the other's library.
	{"nocgo", comm.AwareNoReduceOps, byTag, mpitest.OpenMPI4, []string{mpitest.OpenMPI4, mpitest.MPICH4}},
	{"nocuda", comm.AwareNo, byTag, shm, nil},
	{"nompi", comm.AwareAll, byTag, shm, nil},
	{"arm64", comm.AwareAll, byVariable, shm, nil},
}

// A cell runs its command, and then, if it has a point, gpucomm check there.
type cell struct {
	name    string
	command []string
	*point
	// aside is for cells that mostly compile: they take the time that the others spend waiting.
	aside bool
}

func cells() []cell {
	var all []cell
	for _, p := range suites {
		all = append(all, cell{name: "suite/" + p.build, command: p.testCommand(), point: &p})
	}
	for _, transport := range transports {
		for _, awareness := range awarenesses {
			all = append(all, cell{name: "check/" + transport + "/" + awareness, point: &point{"default", awareness, byVariable, transport, nil}})
		}
	}
	return append(all,
		cell{name: "docs", command: strings.Fields("go test ./docs -count=1 -long")},
		cell{name: "gpu_bundle", command: strings.Fields("go test ./ci/gpu -count=1 -long")},
		cell{name: "spack", command: strings.Fields("go test ./spack -v -count=1 -timeout=30m")},
		cell{name: "generated", command: strings.Fields("ci/generated"), aside: true},
		cell{name: "lint", command: strings.Fields("ci/lint"), aside: true},
		cell{name: "gorgonia", command: strings.Fields("go test -C device/gorgonia ./standin -count=1"), aside: true},
		cell{name: "installing", command: strings.Fields("go test ./ci/installing -count=1 -timeout=30m -long"), aside: true},
	)
}

func (p point) testCommand() []string {
	b := builds[p.build]
	argv := slices.Concat([]string{"go", "test"}, b.flags)
	if p.build != "default" {
		argv = append(argv, "-vet=off") // which the cell lint runs
	}
	if p.build == "nocuda" || p.build == "nompi" { // which only leave code out; three builds run the full suite
		argv = append(argv, "-short")
	}
	skipped := "TestWithSpack" // which the cell spack runs
	if b.emulator != nil {
		// An emulated program can neither start a copy of itself nor give pages back.
		argv = append(argv, "-exec", strings.Join(b.emulator, " "), "-short")
		skipped += "|TestIPCBetweenProcesses|TestSmallAllocationsShareFiles"
	} else if p.build != "default" { // PTX does not depend on how Go is built
		skipped += "|TestCommittedPTXIsCurrent|TestPTXAssemblesWithoutLocalMemory"
	}
	return append(argv, "-skip", skipped, "./...")
}

func (p point) tags() []string {
	tags := slices.Clone(builds[p.build].tags)
	if p.source == byTag {
		tags = append(tags, "gpuaware_"+p.awareness)
	}
	return tags
}

// env has the tags in GOFLAGS, so that they also reach the programs that tests build.
func (p point) env() []string {
	env := slices.Clone(builds[p.build].env)
	if tags := p.tags(); len(tags) > 0 {
		env = append(env, "GOFLAGS=-buildvcs=false -tags="+strings.Join(tags, ","))
	}
	if p.source == byVariable {
		env = append(env, "GPUCOMM_GPU_AWARE="+p.awareness)
	}
	if p.mpis == nil {
		return append(env, "GPUCOMM_TEST_MPI=none")
	}
	return append(env, "GPUCOMM_TEST_MPI="+tiered+","+strings.Join(p.mpis, ","))
}
