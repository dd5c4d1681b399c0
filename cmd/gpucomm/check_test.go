package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
)

// busiestRoute returns the route that most cases of a class took on a kind of memory.
func (r *checkReport) busiestRoute(memory, class string) string {
	for _, t := range r.Routes {
		if t.Memory == memory && t.Class == class {
			return t.Route + " over " + t.Transport
		}
	}
	return "none"
}

func TestCheckFallsBackToTheSimulationAndSaysSo(t *testing.T) {
	r := gpucomm(t, []string{"GPUCOMM_GPU_AWARE=no_reduce_ops"}, "check", "-n", "2", "--json").succeeds(t)
	require.Equal(t, 1, strings.Count(r.stderr, "\n"))
	require.Contains(t, r.stderr, "on the CPU simulation")
	var report checkReport
	r.decode(t, &report)
	require.True(t, report.OK)
	require.Equal(t, []any{2, 1, "sim", len(checkCases(2, false, 0))}, []any{report.Ranks, report.Nodes, report.Backend, report.Cases})
	for class, onDevice := range map[string]string{"point-to-point": "direct", "data movement": "direct", "reductions": "staged"} {
		require.Equal(t, "host over shm", report.busiestRoute("slice", class))
		require.Equal(t, "host over shm", report.busiestRoute("allochost", class))
		require.Equal(t, onDevice+" over shm", report.busiestRoute("device", class))
		require.Equal(t, "staged over shm", report.busiestRoute("mixed", class))
	}
}

func TestCheckNeverFallsBackUnasked(t *testing.T) {
	for name, r := range map[string]outcome{
		"alone":             gpucomm(t, nil, "check"),
		"under a launcher":  gpucomm(t, nil, "run", "-n", "2", self(t), "check"),
		"with CUDA by name": gpucomm(t, []string{"GPUCOMM_DEVICE=cuda"}, "check", "-n", "2"),
	} {
		require.Equal(t, 1, r.status, name)
		require.Contains(t, r.stderr, "GPUCOMM_DEVICE=sim", name)
		require.Contains(t, r.stderr, "--host-only", name)
		require.NotContains(t, r.stdout, "ok:", name)
	}
}

func TestCheckOfHostMemoryNeedsNoGPU(t *testing.T) {
	r := gpucomm(t, nil, "check", "--host-only").succeeds(t)
	require.Empty(t, r.stderr)
	require.Regexp(t, `\nok: \d+ cases are right on every rank, on host memory only`, r.stdout)
}

func TestCheckCoversEveryOperationVerbAndMemory(t *testing.T) {
	seen := map[string]bool{}
	for _, k := range checkCases(3, false, 0) {
		seen[fmt.Sprintf("%s%v %v %t", k.Operation, k.Verb, k.Memory, k.Prepared)] = true
		seen[fmt.Sprintf("%s%s%v", k.Type, k.Operator, k.Memory)] = true
	}
	for _, memory := range []string{"[slice]", "[host]", "[device]", "[device slice]"} {
		for _, operation := range conformance.Operations {
			for _, verb := range []string{"do", "start", "enqueue"} {
				require.True(t, seen[operation+verb+" "+memory+" false"] || operation == "Barrier", "%s %s %s", operation, verb, memory)
				require.True(t, seen[operation+verb+" "+memory+" true"] || operation == "Barrier" || operation == "RecvUpTo", "prepared %s %s %s", operation, verb, memory)
			}
		}
		for _, typ := range conformance.Types {
			for _, operator := range conformance.Operators(typ) {
				require.True(t, seen[typ+operator+memory], "%s %s %s", typ, operator, memory)
			}
		}
	}
	require.False(t, slices.ContainsFunc(checkCases(3, true, 0), usesDevice))
}

var slicesOnly = []conformance.Memory{conformance.Slice}

// checkOn runs each rank's own cases, and returns rank 0's report.
func checkOn(t *testing.T, cases ...[]conformance.Case) (report *checkReport, text string, err error) {
	err = comm.Run(t.Context(), len(cases), func(ctx context.Context, c *comm.Comm) error {
		r, err := check(ctx, c, cases[c.Rank()])
		if c.Rank() == 0 {
			report = r
		}
		return err
	})
	var out strings.Builder
	require.NoError(t, writeReport(&out, report, false))
	return report, out.String(), err
}

func TestCheckReportsAWrongResultOfAnyRankAndGoesOn(t *testing.T) {
	good := conformance.Case{Operation: "Broadcast", Count: 100, Memory: slicesOnly}
	other := good
	other.Seed++ // so that rank 1 expects other values than the root sends
	report, text, err := checkOn(t, []conformance.Case{good, good}, []conformance.Case{other, good})
	require.NoError(t, err)
	require.Equal(t, []any{false, 1, 2}, []any{report.OK, report.Wrong, report.Cases})
	require.EqualError(t, report.verdict(), "1 wrong result")
	require.Contains(t, text, "FAILED: rank 1, host over shm, {Operation:Broadcast")
	require.NotContains(t, text, "ok:")
}

func TestCheckReportsTheCaseThatFailed(t *testing.T) {
	report, text, err := checkOn(t, []conformance.Case{{Operation: "Scan", Count: 1, Memory: slicesOnly}}, []conformance.Case{{Operation: "Scan", Count: 2, Memory: slicesOnly}})
	require.ErrorIs(t, err, comm.ErrMismatch)
	require.False(t, report.OK)
	require.Contains(t, text, "FAILED: {Operation:Scan")
}
