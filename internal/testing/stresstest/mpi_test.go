//go:build !nompi

package stresstest

import (
	"context"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

// TestWhatMPIDoes logs the table in docs/reliability.md. It judges only the run without a fault.
func TestWhatMPIDoes(t *testing.T) {
	testenv.Long(t)
	mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
		program := m.Compile(t, "testdata/faults.c")
		for _, fault := range []string{"none", "count", "type", "operator", "root", "operation", "killed", "exit"} {
			ctx, cancel := context.WithTimeout(t.Context(), 8*time.Second)
			start := time.Now()
			output, err := m.Command(t, ctx, 2, program, fault).CombinedOutput()
			returned := regexp.MustCompile(`(?m)^rank \d: .*`).FindAllString(string(output), -1)
			slices.Sort(returned)
			t.Logf("%-9s hung=%-5v %v launcher=%v %q", fault, ctx.Err() != nil, time.Since(start).Round(100*time.Millisecond), err, returned)
			if cancel(); fault == "none" {
				require.Equal(t, []string{"rank 0: success, value 3", "rank 1: success, value 3"}, returned, "%s", output)
			}
		}
	})
}
