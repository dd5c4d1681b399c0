package main

import (
	"context"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/mat"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/examples/internal/exampletest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

func TestMain(m *testing.M) {
	classes["TINY"], classes["UNKNOWN"], classes["WRONG"] = tiny(), tiny(), tiny()
	for name, factor := range map[string]float64{"UNKNOWN": 0, "WRONG": 1 + 1e-9} {
		k := classes[name]
		k.zeta *= factor
		classes[name] = k
	}
	exampletest.Main(m, main)
}

// tiny is a class of 7 rows, whose zeta comes from a dense solve.
func tiny() class {
	k := class{n: 7, nonzeros: 3, iterations: 1, shift: 10}
	a, x := mat.NewDense(k.n, k.n, nil), mat.NewVecDense(k.n, nil)
	for i, row := range rowsOfA(k, 0, k.n) {
		x.SetVec(i, 1)
		for j, value := range row {
			a.Set(i, j, value)
		}
	}
	for range k.iterations {
		var z mat.VecDense
		if err := z.SolveVec(a, x); err != nil {
			panic(err)
		}
		k.zeta = k.shift + 1/mat.Dot(x, &z)
		x.ScaleVec(1/z.Norm(2), &z)
	}
	return k
}

func verify(t *testing.T, ranks int, k class, onDevice bool, route exampletest.Route) {
	output, err := exampletest.Run(t, ranks, func(ctx context.Context, c *comm.Comm, out io.Writer) error {
		err := run(ctx, c, out, k, onDevice)
		taken := map[string]string{}
		for _, s := range c.Stats().Operations {
			taken[s.Operation] += s.Route
		}
		if c.Rank() == ranks-1 && ranks > 1 { // which always has rows
			assert.Subset(t, taken, map[string]string{"Pull": route.Moves, "AllReduce": route.Reduces})
		}
		return err
	}, comm.WithGPUAware(route.Aware))
	require.NoError(t, err)
	require.Regexp(t, `^step \S+s\nzeta -?\d+\.\d{10,}\nverified\n$`, output)
}

var host = exampletest.Route{Aware: comm.AwareAuto, Moves: "host", Reduces: "host"}

func TestAnyRankCount(t *testing.T) {
	for _, ranks := range []int{1, 3, 8} {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			verify(t, ranks, tiny(), false, host)
			exampletest.EachRoute(t, func(t *testing.T, route exampletest.Route) { verify(t, ranks, tiny(), true, route) })
		})
	}
}

func TestClassS(t *testing.T) {
	if testenv.Racing {
		testenv.Long(t)
	}
	exampletest.Verify(t, 3, nil, "-class", "s")
	exampletest.Verify(t, 2, nil, "-device")
}

func TestClassesSAndAOnEachRoute(t *testing.T) {
	testenv.Long(t)
	verify(t, 4, classes["A"], false, host)
	exampletest.EachRoute(t, func(t *testing.T, route exampletest.Route) {
		verify(t, 5, classes["S"], true, route)
		verify(t, 2, classes["A"], true, route)
	})
}

func TestVerdicts(t *testing.T) {
	output, err := exampletest.Launch(t, 2, nil, "-class", "unknown")
	require.NoError(t, err)
	require.Regexp(t, `^step \S+s\nzeta \S+\n$`, output)
	for class, want := range map[string]string{"wrong": "but should be", "B": "must be S, W or A"} {
		output, err = exampletest.Launch(t, 2, nil, "-class", class)
		require.Error(t, err)
		require.Contains(t, output, want)
		require.NotContains(t, output, "verified")
	}
}
