//go:build !nompi

package mpi

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

// standardABI is MPICH 5 with its second library.
func standardABI(t *testing.T) mpitest.MPI {
	m := mpitest.Find(t, mpitest.MPICH5)
	m.Library = testenv.Tool(t, mpitest.MPICH5, "lib/libmpi_abi.so.1")
	return m
}

// requireInC has the C compiler decide each claim: a call survives optimisation, and fails the
// build, only under one that is false.
func requireInC(t *testing.T, m mpitest.MPI, preamble string, claims ...string) {
	source := "#include <stddef.h>\n#include <stdint.h>\n" + preamble + "\nint main(void) {\n"
	for i, claim := range claims {
		source += fmt.Sprintf("void wrong%[1]d(void) __attribute__((error(%[2]q))); if (!(%[3]s)) wrong%[1]d();\n", i, claim, claim)
	}
	path := filepath.Join(t.TempDir(), "claims.c")
	require.NoError(t, os.WriteFile(path, []byte(source+"}\n"), 0o600))
	m.Compile(t, path)
}

func TestConstantsMatchTheHeaders(t *testing.T) {
	check := func(t *testing.T, m mpitest.MPI, column abi, header string) {
		claims := []string{
			"sizeof(MPI_Comm) == sizeof(MPI_Request)",
			fmt.Sprint("sizeof(MPI_Status) <= ", maxStatus),
			fmt.Sprint("MPI_MAX_LIBRARY_VERSION_STRING <= ", maxText),
			fmt.Sprint("MPI_MAX_ERROR_STRING <= ", maxText),
		}
		for _, row := range constants {
			expected := fmt.Sprint(row.values[column])
			if column == abiOpenMPI && row.openMPISymbol != "" {
				expected = "(intptr_t)&" + row.openMPISymbol
			}
			claims = append(claims, fmt.Sprintf("(intptr_t)(%s) == %s", row.c, expected))
		}
		requireInC(t, m, "#include <"+header+">", claims...)
	}
	mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
		if m.IsOpenMPI() {
			check(t, m, abiOpenMPI, "mpi.h")
		} else {
			check(t, m, abiMPICH, "mpi.h")
		}
	})
	t.Run("standard ABI", func(t *testing.T) { check(t, standardABI(t), abiStandard, "mpi_abi.h") })
}

func TestUCXLayoutMatchesItsHeader(t *testing.T) {
	var q ucxQuery
	requireInC(t, mpitest.Find(t, mpitest.OpenMPI5), "#include <ucp/api/ucp.h>", strings.Split(fmt.Sprintf(
		"UCP_PARAM_FIELD_FEATURES == %d;UCP_FEATURE_TAG == %d;UCP_ATTR_FIELD_MEMORY_TYPES == %d;"+
			"UCS_MEMORY_TYPE_HOST == %d;UCS_MEMORY_TYPE_CUDA == %d;"+
			"offsetof(ucp_params_t, features) == %d;offsetof(ucp_context_attr_t, memory_types) == %d",
		ucxParamFeatures, ucxFeatureTag, ucxAttrMemoryTypes, ucxMemoryHost, ucxMemoryCUDA,
		unsafe.Offsetof(q.params.features), unsafe.Offsetof(q.attr.memoryTypes)), ";")...)
}
