//go:build !nompi

package clustertest

import (
	"context"
	"os"
	"os/exec"
	"slices"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/ffi"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/reduceops"
)

// behindShim puts a library in front of the job's MPI that makes it GPU-aware for the simulation.
// Open MPI is then kept from its shared memory component, which a real CUDA build replaces.
func behindShim(t *testing.T, j job) job {
	j.env = append(j.env, "OMPI_MCA_btl=self,tcp")
	j.prepare = func(cmd *exec.Cmd) {
		cmd.Env = append(cmd.Env, "GPUCOMM_MPI_LIBRARY="+j.mpi.Compile(t, "../../transport/mpi/testdata/aware.c", "-shared"))
	}
	return j
}

// shim sees every address that MPI is given.
type shim struct {
	messages, reductions atomic.Int64 // of device memory
	spoil                atomic.Bool  // give MPI null addresses
}

func openShim(t *testing.T, c *comm.Comm) *shim {
	d, err := c.Device()
	require.NoError(t, err)
	stream, err := d.NewStream()
	require.NoError(t, err)
	library, err := ffi.Open(os.Getenv("GPUCOMM_MPI_LIBRARY"))
	require.NoError(t, err)
	s, hook := new(shim), library.Lookup("translate")
	const span = 1 << 32 // the Go heap grows from one address, far from other mappings
	goHeap := uintptr(unsafe.Pointer(s))
	**(**uintptr)(unsafe.Pointer(&hook)) = purego.NewCallback(func(address uintptr, reduces int32) (host uintptr) {
		assert.False(t, goHeap-span < address && address < goHeap+span, "MPI was given Go's memory")
		if s.spoil.Load() {
			return 0
		} else if _, err := d.Driver().Lookup(address); err != nil {
			return address
		}
		[]*atomic.Int64{&s.messages, &s.reductions}[reduces].Add(1)
		assert.NoError(t, sim.Launch(stream, func(k sim.Kernel) { host = uintptr(unsafe.Pointer(&sim.Slice[byte](k, address, 1)[0])) }))
		assert.NoError(t, stream.Sync())
		return host
	})
	return s
}

var onDevice = []conformance.Memory{conformance.Device}

// requireRoute runs k on device memory, and checks what MPI saw of it.
func (s *shim) requireRoute(t *testing.T, ctx context.Context, c *comm.Comm, k conformance.Case, direct bool) comm.Route {
	t.Helper()
	before := s.messages.Load() + s.reductions.Load()
	k.Memory, k.Even = onDevice, true
	route, err := k.Check(ctx, c)
	require.NoError(t, err, "%v", k)
	require.Equal(t, [2]bool{direct, !direct}, [2]bool{route.Direct, route.Staged}, "%v went %v", k, route)
	require.Equal(t, direct, s.messages.Load()+s.reductions.Load() > before, "whether MPI saw device memory in %v", k)
	return route
}

func TestAwareOpenMPIGetsDevicePointersButNotToReduce(t *testing.T) {
	for name, placement := range map[string][]int{mpitest.OpenMPI4: {0, 1, 1}, mpitest.OpenMPI5: oneNode(3)} {
		t.Run(name, func(t *testing.T) {
			j := job{mpi: mpitest.Find(t, name), placement: placement}
			if name == mpitest.OpenMPI5 {
				j.env = []string{overMPI}
			}
			behindShim(t, j).joined(t, func(ctx context.Context, c *comm.Comm) {
				s := openShim(t, c)
				for _, operation := range conformance.Operations {
					for verb, count := range []int{1, 20_000} {
						k := conformance.Case{Operation: operation, Count: count, Root: 1, Verb: conformance.Start - conformance.Verb(verb)}
						switch {
						case operation == "Barrier" || operation == "Pull" || operation == "Push":
						case operation == "SendRecv" || operation == "RecvUpTo":
							if name == mpitest.OpenMPI5 { // on nodes some pairs use shared memory
								s.requireRoute(t, ctx, c, k, true)
							}
						case conformance.Reduces(operation):
							require.Regexp(t, "NO_GPU_REDUCE_OPS: .*CPU arithmetic", s.requireRoute(t, ctx, c, k, false).Reason)
						case count > 1 || operation != "Broadcast":
							s.requireRoute(t, ctx, c, k, true)
						}
					}
				}
				s.requireRoute(t, ctx, c, conformance.Case{Operation: "AllGather", Count: 999, Strided: true}, false)
				require.NoError(t, conformance.Series(ctx, c, 1, cases(80), 256<<10, nil, nil))
				require.Contains(t, routesTaken(c, "Send"), "direct")
				require.NotContains(t, routesTaken(c, "AllReduce"), "direct")
				require.Empty(t, c.Info().MPI.Runs)
			})
		})
	}
}

// Only rank 1 has memory like that of a pool, so rank 0 must learn the route from the header.
func TestUnexportableMemoryReachesMPIOnlyUnderAll(t *testing.T) {
	for awareness, name := range map[string]string{comm.AwareAuto: mpitest.OpenMPI5, comm.AwareNoReduceOps: mpitest.MPICH5, comm.AwareAll: mpitest.MPICH5} {
		t.Run(awareness, func(t *testing.T) {
			j := job{mpi: mpitest.Find(t, name), placement: []int{0, 1}, env: []string{"GPUCOMM_GPU_AWARE=" + awareness}}
			behindShim(t, j).joined(t, func(ctx context.Context, c *comm.Comm) {
				const count = 20_000
				s, direct := openShim(t, c), awareness == comm.AwareAll
				d, err := c.Device()
				require.NoError(t, err)
				stream, err := d.NewStream()
				require.NoError(t, err)
				x, err := buffer.Alloc[int32](stream, count)
				require.NoError(t, err)
				require.True(t, c.Explain(comm.Broadcast(x, 0)).Direct, "exportable memory")
				if c.Rank() == 1 {
					address, err := sim.Control(d).AllocUnexportable(4 * count)
					require.NoError(t, err)
					x, err = buffer.Wrap[int32](stream, address, count, nil)
					require.NoError(t, err)
					require.Equal(t, direct, c.Explain(comm.Broadcast(x, 0)).Direct)
				}
				for source := range 2 {
					message := comm.Recv(x, source, 0)
					if c.Rank() == source {
						message = comm.Send(x, 1-source, 0)
					}
					for _, op := range []comm.Op{message, comm.Broadcast(x, source)} {
						values, before := slices.Repeat([]int32{int32(c.Rank() + 1)}, count), s.messages.Load()
						require.NoError(t, buffer.Copy(x, buffer.Of(values)))
						require.NoError(t, c.Do(ctx, op))
						require.NoError(t, buffer.Copy(buffer.Of(values), x))
						require.Equal(t, slices.Repeat([]int32{int32(source + 1)}, count), values)
						require.Equal(t, direct, s.messages.Load() > before, "whether MPI saw device memory")
					}
				}
			})
		})
	}
}

func TestOpenMPIThatOnlyClaimsCUDAIsNotBelieved(t *testing.T) {
	j := job{mpi: mpitest.Find(t, mpitest.OpenMPI5), placement: oneNode(2), env: []string{
		overMPI, "OMPI_MCA_pml=ucx", "OMPI_MCA_pml_ucx_tls=any", "OMPI_MCA_pml_ucx_devices=any",
	}}
	behindShim(t, j).joined(t, func(ctx context.Context, c *comm.Comm) {
		route := openShim(t, c).requireRoute(t, ctx, c, conformance.Case{Operation: "SendRecv", Count: 2}, false)
		require.Contains(t, route.Reason, "UCX_TLS")
	})
}

func TestInsistingGivesMPICHTheReductionsThatItComputesRightly(t *testing.T) {
	j := job{mpi: mpitest.Find(t, mpitest.MPICH5), placement: oneNode(3), env: []string{overMPI, "GPUCOMM_GPU_AWARE=all"}}
	behindShim(t, j).joined(t, func(ctx context.Context, c *comm.Comm) {
		s := openShim(t, c)
		for _, operation := range []string{"AllReduce", "Reduce"} {
			for _, inPlace := range []bool{false, true} {
				k := conformance.Case{Operation: operation, Type: "float32", Operator: "Sum", Count: 5000, Root: 2, InPlace: inPlace}
				s.requireRoute(t, ctx, c, k, true)
				s.requireRoute(t, ctx, c.Lane(1), k, false)
				k.Operator = "Min" // which MPI gets wrong for NaN
				s.requireRoute(t, ctx, c, k, false)
			}
		}
		require.EqualValues(t, 0, s.messages.Load())
		require.Contains(t, c.Info().MPI.Runs["Sum"], "float32")
		require.NotContains(t, c.Info().MPI.Runs["Min"], "float32")
		require.NoError(t, conformance.Series(ctx, c, 2, cases(80), 256<<10, func(k *conformance.Case) { k.Memory = onDevice }, nil))
	})
}

func TestAnErrorOfMPIComesBackWithItsText(t *testing.T) {
	layouts(t, [][]int{oneNode(2), oneNode(2), nil, nil}, func(t *testing.T, j job) {
		j.env, j.unclean = []string{overMPI}, true
		behindShim(t, j).joined(t, func(ctx context.Context, c *comm.Comm) {
			s := openShim(t, c)
			require.NoError(t, c.Do(ctx, comm.Barrier()))
			announce(t, "met", c.Rank())
			await(t, ctx, "met", 1-c.Rank())
			s.spoil.Store(true)
			x := buffer.Of([]int32{1})
			require.Regexp(t, "(?i)AllReduce.*MPI_I(send|recv): .*buffer", c.Do(ctx, comm.AllReduce(x, x, reduceops.Sum)))
			require.ErrorIs(t, c.Do(ctx, comm.Barrier()), comm.ErrBroken)
		})
	})
}
