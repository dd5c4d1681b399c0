package comm_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/reduceops"
)

// These run on the simulation, so they time the library's own work, and say nothing of a driver's.

// BenchmarkSimulatedEnqueue times Enqueue on streams that are busy, with the peer in step.
func BenchmarkSimulatedEnqueue(b *testing.B) {
	const batch = 32 // too few to fill a launch queue
	for route, aware := range deviceRoutes {
		for _, operation := range []string{"AllReduce", "SendRecv", "AllReduce/prepared", "SendRecv/prepared"} {
			b.Run(route+"/"+operation, func(b *testing.B) {
				simJob{ranks: 2, aware: aware, config: sim.Config{MaxDelay: sim.NoDelay}}.run(b, func(r *simRank) {
					x, y := r.filled(1024, 0), r.filled(1024, 0)
					ops := r.ring(y, x)
					if strings.HasPrefix(operation, "AllReduce") {
						ops = []comm.Op{comm.AllReduce(y, x, reduceops.Sum)}
					}
					if strings.HasSuffix(operation, "prepared") {
						ops = []comm.Op{r.prepareOps(ops...).Op()}
					}
					r.enqueue(ops...)
					r.flush()
					times := make([]time.Duration, 0, b.N)
					for len(times) < b.N {
						release := r.Hold(r.stream)
						for range min(batch, b.N-len(times)) {
							start := time.Now()
							err := r.Enqueue(r.ctx, ops...)
							times = append(times, time.Since(start))
							r.NoError(err)
						}
						release()
						r.flush()
					}
					if slices.Sort(times); r.Rank() == 0 {
						b.ReportMetric(float64(times[len(times)/2]), "ns/op")
						b.ReportMetric(float64(times[len(times)*9/10]), "p90-ns")
					}
				})
			})
		}
	}
}

// BenchmarkSimulatedOverlap reports how much of a staged 16 MiB AllReduce a caller hides by working
// between Start and Wait. The simulation copies with the CPU, so computing hides it only with three
// cores per rank; sleeping stands for work that has a core of its own.
func BenchmarkSimulatedOverlap(b *testing.B) {
	for name, work := range map[string]func(time.Duration){
		"sleeping": time.Sleep,
		"computing": func(d time.Duration) {
			for start := time.Now(); time.Since(start) < d; {
			}
		},
	} {
		b.Run(name, func(b *testing.B) {
			simJob{ranks: 2, aware: comm.AwareNo, config: sim.Config{MaxDelay: sim.NoDelay}}.run(b, func(r *simRank) {
				x := r.filled(4<<20, 0)
				median := func(between func()) time.Duration {
					times := make([]time.Duration, b.N)
					for i := range times {
						r.barrier()
						start := time.Now()
						request := r.Start(r.ctx, comm.AllReduce(x, x, reduceops.Sum))
						between()
						r.NoError(request.Wait())
						times[i] = time.Since(start)
					}
					slices.Sort(times)
					return times[len(times)/2]
				}
				r.do(comm.AllReduce(x, x, reduceops.Sum))
				alone := median(func() {})
				if both := median(func() { work(alone) }); r.Rank() == 0 {
					b.ReportMetric(float64(alone), "ns/op")
					b.ReportMetric(100*float64(2*alone-both)/float64(alone), "%hidden")
				}
			})
		})
	}
}
