// Package sim simulates GPUs on the CPU, strictly enough that a test catches what a GPU would.
//
//   - Host code that touches a device pointer faults. Copies and kernels are checked against the
//     bounds of their allocations, and kernels reach host memory only if it is registered.
//   - Each [Machine.Open] makes a context of its own, like a separate process. Memory crosses
//     contexts and processes only by Export and Import.
//   - Fresh memory holds garbage, and an address is used again after Free.
//   - What CUDA leaves undefined breaks the context: Free while a running process has an import,
//     a second Unimport, and Unimport or Unregister before the work on that memory has finished.
//   - Streams run behind the host with seeded delays, so a missing wait gives wrong data.
//   - Whatever may block under CUDA does block: Free, Register, Unregister, Unimport, the first
//     launch on a type, a copy of unregistered memory, and queueing on a full launch queue.
//   - A fault in queued work breaks its context: the remaining work is dropped and every later
//     call fails.
//
// [Launch] runs a Go function as a kernel, and [Control] lets tests count traffic, inject failures
// and hold up streams. The simulation's timing says nothing about a GPU's.
package sim

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gpucomm/gpucomm/device"
)

// NoDelay as [Config.MaxDelay] starts queued work as soon as possible, though still asynchronously.
const NoDelay time.Duration = -1

const maxGPUs = 1 << 16

// Config describes a simulated node. A zero field takes its default.
type Config struct {
	// GPUs is how many there are: 8 by default.
	GPUs int
	// MemoryBytes is each GPU's capacity: 16 GiB by default. Only what is allocated takes host memory.
	MemoryBytes int
	// Seed chooses the delays and the garbage in fresh memory.
	Seed uint64
	// MaxDelay bounds the random pause before a piece of queued work: 20 µs by default.
	MaxDelay time.Duration
	// OneQueue puts all streams of a context on one hardware queue, so that a stalled stream holds
	// up everything that the context queues later.
	OneQueue bool
	// QueueDepth is how much unfinished work a queue takes before queueing blocks: 1,024 by default.
	QueueDepth int
	// NoStreamMemOps makes GPUs that refuse WriteWord, WaitWord and WaitWords, and say so in their Info.
	NoStreamMemOps bool
}

// Machine is a node of simulated GPUs. It holds no resources, and is safe for concurrent use.
type Machine struct {
	config Config
	gpus   []gpu
	err    error // what is wrong with config
}

type gpu struct {
	index  int
	used   atomic.Int64
	opened atomic.Uint64 // counts contexts, so that each gets delays of its own
}

// New makes a machine. If config is invalid, [Machine.Open] says why.
func New(config Config) *Machine {
	config.GPUs = cmp.Or(config.GPUs, 8)
	config.MemoryBytes = cmp.Or(config.MemoryBytes, 16<<30)
	config.MaxDelay = cmp.Or(config.MaxDelay, 20*time.Microsecond)
	config.QueueDepth = cmp.Or(config.QueueDepth, 1024)
	if config.GPUs < 0 || config.GPUs > maxGPUs || config.MemoryBytes < 0 || config.QueueDepth < 0 {
		return &Machine{err: fmt.Errorf("sim: a size is negative, or there are over %d GPUs: %+v", maxGPUs, config)}
	}
	m := &Machine{config: config, gpus: make([]gpu, config.GPUs)}
	for i := range m.gpus {
		m.gpus[i].index = i
	}
	return m
}

// GPUs returns how many GPUs the machine has.
func (m *Machine) GPUs() int { return len(m.gpus) }

// Open makes a new context on a GPU. Its UUID depends only on the index.
func (m *Machine) Open(gpu int) (*device.Device, error) {
	if m.err != nil {
		return nil, m.err
	}
	if gpu < 0 || gpu >= len(m.gpus) {
		return nil, fmt.Errorf("sim: there is no GPU %d: the machine has 0 to %d", gpu, len(m.gpus)-1)
	}
	return device.New(newContext(m.config, &m.gpus[gpu])), nil
}

// FromEnv makes the machine that GPUCOMM_DEVICE=sim uses. These variables set the fields of [Config]:
//
//	GPUCOMM_SIM_GPUS       a count
//	GPUCOMM_SIM_SEED       a whole number
//	GPUCOMM_SIM_DELAY      a duration such as 200us, or 0 for none
//	GPUCOMM_SIM_ONE_QUEUE  yes or no
func FromEnv() (*Machine, error) {
	var config Config
	for _, setting := range []struct {
		name, want string
		parse      func(string) bool
	}{
		{"GPUCOMM_SIM_GPUS", fmt.Sprint("a count from 1 to ", maxGPUs), func(text string) bool {
			n, err := strconv.Atoi(text)
			config.GPUs = n
			return err == nil && n >= 1 && n <= maxGPUs
		}},
		{"GPUCOMM_SIM_SEED", "a whole number from 0", func(text string) bool {
			n, err := strconv.ParseUint(text, 10, 64)
			config.Seed = n
			return err == nil
		}},
		{"GPUCOMM_SIM_DELAY", "a duration such as 200us or 2ms, or 0", func(text string) bool {
			d, err := time.ParseDuration(text)
			config.MaxDelay = cmp.Or(d, NoDelay)
			return err == nil && d >= 0
		}},
		{"GPUCOMM_SIM_ONE_QUEUE", "yes or no", func(text string) (ok bool) {
			config.OneQueue, ok = switches[text]
			return ok
		}},
	} {
		typed := os.Getenv(setting.name)
		if text := strings.ToLower(strings.Join(strings.Fields(typed), "")); text != "" && !setting.parse(text) {
			return nil, fmt.Errorf("sim: %s is %q: want %s", setting.name, typed, setting.want)
		}
	}
	return New(config), nil
}

var switches = map[string]bool{
	"yes": true, "true": true, "on": true, "1": true,
	"no": false, "false": false, "off": false, "0": false,
}
