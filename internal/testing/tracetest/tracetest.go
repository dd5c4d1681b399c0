// Package tracetest reads a trace back, as strictly as a viewer does.
package tracetest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"time"
)

// Span is an operation or a part of one.
type Span struct {
	Rank       int
	Row, Name  string
	Parent     string // the span of its row that it lies in
	Start, End time.Duration
	Details    map[string]any
	thread     int
}

// Never is the end of a span that was still running.
const Never = time.Duration(math.MaxInt64)

// Read returns the spans in order of rank, row and start. It fails unless the file is valid JSON, every
// rank and row has a name, and the spans of each row nest.
func Read(path string) (spans []Span, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var events []struct {
		Ph, Name string
		PID, TID int
		TS, Dur  float64
		Args     map[string]any
	}
	if err := json.Unmarshal(text, &events); err != nil {
		return nil, err
	}
	names, open := map[[2]int]string{}, map[[2]int]int{}
	for _, e := range events {
		row, start := [2]int{e.PID, e.TID}, time.Duration(math.Round(e.TS*1000))
		span := Span{Rank: e.PID, Row: names[row], Name: e.Name, Start: start, End: Never, Details: e.Args, thread: e.TID}
		switch begun, isOpen := open[row]; {
		case e.Ph == "M":
			if name, ok := e.Args["name"].(string); ok {
				names[row] = name
			}
		case span.Row == "" || names[[2]int{e.PID, 0}] != fmt.Sprint("rank ", e.PID):
			return nil, fmt.Errorf("%+v is on a track without a name", e)
		case e.Ph == "X":
			span.End = start + time.Duration(math.Round(e.Dur*1000))
			spans = append(spans, span)
		case e.Ph == "B" && !isOpen:
			open[row], spans = len(spans), append(spans, span)
		case e.Ph == "E" && isOpen:
			spans[begun].End, spans[begun].Details = start, e.Args
			delete(open, row)
		default:
			return nil, fmt.Errorf("%+v is out of place", e)
		}
	}
	return spans, nest(spans)
}

func nest(spans []Span) error {
	slices.SortStableFunc(spans, func(a, b Span) int {
		return cmp.Or(a.Rank-b.Rank, a.thread-b.thread, cmp.Compare(a.Start, b.Start), cmp.Compare(b.End, a.End))
	})
	var around []Span
	for i, s := range spans {
		around = slices.DeleteFunc(around, func(outer Span) bool { return outer.Rank != s.Rank || outer.thread != s.thread || outer.End <= s.Start })
		if len(around) > 0 {
			outer := around[len(around)-1]
			if spans[i].Parent = outer.Name; s.End > outer.End {
				return fmt.Errorf("%+v overlaps the end of %+v", s, outer)
			}
		}
		around = append(around, s)
	}
	return nil
}
