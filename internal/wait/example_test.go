package wait_test

import (
	"fmt"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/internal/wait"
)

func Example() {
	var value atomic.Int32
	var events wait.EventCount
	go func() {
		value.Store(7)
		events.NotifyAll()
	}()

	policy := wait.NewPolicy(2, 2, true)
	for backoff := (wait.Backoff{}); value.Load() == 0; {
		if !backoff.Pause(&policy, wait.CheapPoll) {
			continue
		}
		if key := events.Arm(); value.Load() == 0 {
			events.Sleep(key, wait.Tick)
		}
	}
	fmt.Println(value.Load())
	// Output: 7
}
