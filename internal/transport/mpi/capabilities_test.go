package mpi

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/reduceops"
)

func TestIdentify(t *testing.T) {
	for banner, expected := range map[string]identity{
		"Open MPI v4.1.4, package: Debian OpenMPI, ident: 4.1.4":           {nameOpenMPI, "4.1.4", false},
		"MPICH Version:\t4.0.2\nMPICH Device:\tch4:ucx\n":                  {nameMPICH, "4.0.2", true},
		"MVAPICH2 Version      :\t2.3.7\n":                                 {nameMVAPICH, "2.3.7", false},
		"Intel(R) MPI Library 2021.11 for Linux* OS\n":                     {nameIntel, "2021.11", false},
		"MPI VERSION    : CRAY MPICH version 8.1.28.29 (ANL base 3.4a2)\n": {nameCray, "8.1.28.29", false},
		"Another MPI 1.0\n": {name: "Another MPI 1.0"},
	} {
		assert.Equal(t, expected, identify(banner))
	}
}

func TestOpenMPIVersionsThatNeedThreadMultiple(t *testing.T) {
	for version, expected := range map[string]bool{
		"4.0.7": true, "4.1.6": true, "4.1.7a1": true, "4.1.7": false, "4.1.10": false,
		"5.0.0rc12": true, "5.0.3": true, "5.0.4": false, "5.0.11": false, "6.0.0": false, "": true,
	} {
		assert.Equal(t, expected, identity{name: nameOpenMPI, version: version}.needsThreadMultiple(), version)
	}
	assert.False(t, identity{name: nameMPICH, version: "4.0.2"}.needsThreadMultiple())
}

// formatSupport gives a letter for each class: yes, in doubt, or crashes.
func formatSupport(c Capabilities) (letters string) {
	for _, s := range []Support{c.PointToPoint, c.Reductions} {
		letters += map[[2]bool]string{{true, false}: "y", {false, false}: "?", {false, true}: "x"}[[2]bool{s.Device, s.Crashes}]
	}
	return letters
}

func TestDetectCapabilities(t *testing.T) {
	openMPI := func(version, pml string, change func(*libraryInfo)) libraryInfo {
		f := libraryInfo{identity: identity{name: nameOpenMPI, version: version}, pml: pml,
			builtWithCUDA: true, cudaEnabled: true, hasQuery: true, query: true, ucxHasCUDA: true}
		change(&f)
		return f
	}
	same := func(*libraryInfo) {}
	mpich, overUCX := identity{nameMPICH, "4.2.0", false}, identity{nameMPICH, "4.2.0", true}
	for _, row := range []struct {
		info               libraryInfo
		expected, evidence string
	}{
		{openMPI("5.0.11", "ob1", same), "yx", "ob1"},
		{openMPI("5.0.11", "ucx", same), "yx", "UCX"},
		{openMPI("5.0.11", "ucx", func(f *libraryInfo) { f.ucxHasCUDA = false }), "xx", "UCX_TLS"},
		{openMPI("4.1.4", "ucx", func(f *libraryInfo) { f.builtWithCUDA = false }), "?x", "has it off"},
		{openMPI("4.1.4", "ob1", func(f *libraryInfo) { f.cudaEnabled = false }), "xx", "opal_cuda_support=1"},
		{openMPI("4.1.4", "ob1", func(f *libraryInfo) { f.builtWithCUDA = false }), "xx", "without CUDA"},
		{openMPI("5.0.11", "ob1", func(f *libraryInfo) { f.query = false }), "xx", "no GPU"},
		{openMPI("5.0.11", "ob1", func(f *libraryInfo) { f.hostOnlyShm = true }), "?x", "smcuda"},
		{openMPI("5.0.11", "cm", same), "?x", "provider"},
		{openMPI("5.0.11", "ob1", func(f *libraryInfo) { f.noDevice = "no driver" }), "?x", "no driver"},
		{libraryInfo{identity: mpich, hasQuery: true}, "xx", "says no"},
		{libraryInfo{identity: mpich, hasQuery: true, query: true}, "y?", "says yes"},
		{libraryInfo{identity: overUCX, hasQuery: true, query: true}, "??", "UCX_TLS"},
		{libraryInfo{identity: overUCX, hasQuery: true, query: true, ucxHasCUDA: true}, "y?", "says yes"},
		{libraryInfo{identity: identity{name: nameMVAPICH}}, "??", "no MPIX_Query_cuda_support"},
		{libraryInfo{identity: identity{nameMVAPICH, "2.3.7", false}, hasQuery: true, query: true}, "??", "MV2_USE_CUDA=1"},
		{libraryInfo{identity: identity{nameMVAPICH, "3.0", false}, hasQuery: true, query: true}, "??", "MVP_USE_CUDA=1"},
		{libraryInfo{identity: identity{nameMVAPICH, "3.0", false}, hasQuery: true, query: true, mvapichCUDA: true}, "y?", "says yes"},
		{libraryInfo{identity: identity{nameMVAPICH, "4.0", false}, hasQuery: true, query: true}, "y?", "says yes"},
		{libraryInfo{identity: identity{name: nameIntel}, hasQuery: true, query: true}, "??", "not known"},
		{libraryInfo{identity: identity{name: nameCray}}, "xx", crayGPUVariable},
		{libraryInfo{identity: identity{name: nameCray}, crayGPU: true}, "y?", "GTL"},
	} {
		c := detectCapabilities(row.info)
		assert.Equal(t, row.expected, formatSupport(c), "%+v", row.info)
		assert.Contains(t, c.PointToPoint.Evidence, row.evidence)
	}
}

func TestDecisionsAreCautiousAndExplained(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := libraryInfo{pml: rapid.SampledFrom([]string{"ob1", "ucx", "cm"}).Draw(t, "pml")}
		f.name = rapid.SampledFrom([]string{nameOpenMPI, nameMPICH, nameMVAPICH, nameIntel, nameCray, "Another"}).Draw(t, "name")
		for _, flag := range []*bool{&f.overUCX, &f.builtWithCUDA, &f.cudaEnabled, &f.hasQuery, &f.query, &f.hostOnlyShm, &f.ucxHasCUDA, &f.crayGPU, &f.mvapichCUDA} {
			*flag = rapid.Bool().Draw(t, "flag")
		}
		c := detectCapabilities(f)
		require.Regexp(t, `^([y?][?x]|xx)$`, formatSupport(c))
		require.Equal(t, c.Reductions.Crashes, c.AllCrashes != "")
		require.False(t, c.PointToPoint.Device && !f.query && !f.crayGPU)
		for _, s := range []Support{c.PointToPoint, c.Reductions} {
			require.Regexp(t, `^[A-Z][^%]*\.$`, s.Evidence)
		}
	})
}

func TestKnownWrongArithmeticIsLeftOut(t *testing.T) {
	openMPI, mpich4 := Capabilities{Name: nameOpenMPI, Version: "5.0.11"}, Capabilities{Name: nameMPICH, Version: "4.0.2"}
	assert.True(t, openMPI.Computes(reduceops.TypeFloat32, reduceops.OpSum))
	assert.False(t, openMPI.Computes(reduceops.TypeUint8, reduceops.OpSum))
	assert.False(t, openMPI.Computes(reduceops.TypeFloat32, reduceops.OpMin))
	assert.False(t, openMPI.Computes(reduceops.TypeFloat16, reduceops.OpSum))
	assert.False(t, openMPI.Computes(reduceops.TypeLoc|reduceops.TypeInt32, reduceops.OpMinLoc))
	assert.False(t, mpich4.Computes(reduceops.TypeUint32, reduceops.OpMax))
}
