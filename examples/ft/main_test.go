package main

import (
	"context"
	"io"
	"math"
	"math/cmplx"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/examples/internal/exampletest"
	"github.com/gpucomm/gpucomm/examples/internal/nas"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

func TestMain(m *testing.M) {
	wrong := tiny()
	wrong.checksum *= 1 + 1e-11
	classes["UNKNOWN"], classes["WRONG"] = class{nx: 4, ny: 2, nz: 2}, wrong
	exampletest.Main(m, main)
}

// tiny is a class of 4 × 3 × 5 points, whose checksum comes from the transform's definition.
func tiny() class {
	k := class{nx: 4, ny: 3, nz: 5}
	n, random := k.nx*k.ny*k.nz, nas.After(0)
	wave := func(m, x, y, z int) complex128 {
		turns := float64(m%k.nx*x)/float64(k.nx) + float64(m/k.nx%k.ny*y)/float64(k.ny) + float64(m/k.nx/k.ny*z)/float64(k.nz)
		return cmplx.Rect(1, 2*math.Pi*turns)
	}
	spectrum := make([]complex128, n)
	for i := range n {
		u := complex(random.Draw(), random.Draw())
		for m := range spectrum {
			spectrum[m] += u / wave(m, i%k.nx, i/k.nx%k.ny, i/k.nx/k.ny)
		}
	}
	squared := func(i, n int) float64 { return math.Pow(float64(min(i, n-i)), 2) }
	for m, amplitude := range spectrum {
		length := squared(m%k.nx, k.nx) + squared(m/k.nx%k.ny, k.ny) + squared(m/k.nx/k.ny, k.nz)
		var sum complex128
		for j := 1; j <= 1024; j++ {
			sum += wave(m, j%k.nx, 3*j%k.ny, 5*j%k.nz)
		}
		k.checksum += sum * amplitude * complex(math.Exp(-4e-6*math.Pi*math.Pi*length*6)/float64(n), 0)
	}
	return k
}

func TestAnyRankCount(t *testing.T) {
	k := tiny()
	for ranks := 1; ranks <= 7; ranks++ {
		output, err := exampletest.Run(t, ranks, func(ctx context.Context, c *comm.Comm, out io.Writer) error { return run(ctx, c, out, k) })
		require.NoError(t, err, "%d ranks", ranks)
		require.Regexp(t, `^checksum \(\d+\.\d{10,}\+\d+\.\d{10,}i\)\nverified\n$`, output)
	}
}

func TestClassS(t *testing.T) { exampletest.Verify(t, 3, nil) }

func TestClassA(t *testing.T) {
	testenv.Long(t)
	exampletest.Verify(t, 4, nil, "-class", "A")
}

func TestVerdicts(t *testing.T) {
	output, err := exampletest.Launch(t, 2, nil, "-class", "unknown")
	require.NoError(t, err)
	require.Regexp(t, `^checksum \S+\n$`, output)
	output, err = exampletest.Launch(t, 2, nil, "-class", "wrong")
	require.Error(t, err)
	require.Contains(t, output, "but should be")
	require.NotContains(t, output, "verified")
}
