package outcome_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/outcome"
)

// failingFrom is a log whose operations fail from the given ticket on.
type failingFrom int64

func (first failingFrom) IsSettled(ticket int64) bool { return ticket < int64(first) }

func (first failingFrom) GetFailure(ticket int64) error {
	return fmt.Errorf("ticket=%d follows the failed ticket=%d", ticket, first)
}

func ExampleSet() {
	var producer, consumer outcome.Set
	producer.Add(outcome.Mark{Log: failingFrom(2), Ticket: 1})
	fmt.Println(producer.GetFailure())
	producer.Add(outcome.Mark{Log: failingFrom(2), Ticket: 3})
	consumer.Merge(&producer)
	fmt.Println(consumer.GetFailure())
	// Output:
	// <nil>
	// ticket=3 follows the failed ticket=2
}
