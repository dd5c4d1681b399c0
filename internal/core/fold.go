package core

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"reflect"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// MaxFoldBytes is the most that a value of [Fold] may take once encoded, at any stage of merging.
const MaxFoldBytes = 1 << 30

// FoldLimit is MaxFoldBytes, except in tests.
var FoldLimit = MaxFoldBytes

// Fold is comm.Fold.
func Fold[V any](ctx context.Context, c *Comm, mine V, merge func(a, b V) V) (result V, err error) {
	var final encodedValue
	err = c.compound(ctx, transport.Fold, func(o *operation) error {
		return o.recoverPanic(func() (err error) {
			final, err = foldUp(o, mine, merge)
			if err == nil {
				err = final.broadcast(o)
			}
			return err
		})
	})
	if err != nil {
		return result, err
	}
	if result, err = decodeValue[V](final); err != nil {
		return result, fmt.Errorf("gpucomm: Fold: %w", err)
	}
	return result, nil
}

// encodedValue is an encoded value, or the text of the error that took its place.
type encodedValue struct {
	head [2]int // the length, and whether it is an error
	body []byte
}

// encodeValue encodes a list of the value, or an empty one for a nil pointer, which gob refuses. As a field of
// a struct, a pointer to zero would arrive as nil.
func encodeValue[V any](value V, rank int) encodedValue {
	list := []V{value}
	if v := reflect.ValueOf(list).Index(0); v.Kind() == reflect.Pointer && v.IsNil() {
		list = nil
	}
	var encoded bytes.Buffer
	err := gob.NewEncoder(&encoded).Encode(list)
	if err == nil && encoded.Len() > FoldLimit {
		err = fmt.Errorf("it takes %d bytes, above the limit of %d", encoded.Len(), FoldLimit)
	}
	if err != nil {
		return encodeError(fmt.Errorf("rank %d cannot send its %T: %w", rank, value, err))
	}
	return encodedValue{[2]int{encoded.Len(), 0}, encoded.Bytes()}
}

func encodeError(err error) encodedValue {
	return encodedValue{[2]int{len(err.Error()), 1}, []byte(err.Error())}
}

func decodeValue[V any](p encodedValue) (value V, err error) {
	if p.head[1] != 0 {
		return value, errors.New(string(p.body))
	}
	var list []V
	if err := gob.NewDecoder(bytes.NewReader(p.body)).Decode(&list); err != nil {
		return value, fmt.Errorf("a value cannot be decoded as %v: %w", reflect.TypeFor[V](), err)
	}
	if len(list) > 0 {
		value = list[0]
	}
	return value, nil
}

// allocate makes room for the body that a peer's head announces.
func (p *encodedValue) allocate() error {
	if p.head[0] < 0 || p.head[0] > MaxFoldBytes {
		return fmt.Errorf("a peer announced a value of %d bytes", p.head[0])
	}
	p.body = make([]byte, p.head[0])
	return nil
}

// foldUp merges along a binomial tree, and returns the whole on rank 0.
func foldUp[V any](o *operation, mine V, merge func(a, b V) V) (encodedValue, error) {
	if err := o.step(NewBarrier()); err != nil {
		return encodedValue{}, err
	}
	rank, size, channel := o.comm.rank, len(o.comm.ranks), &o.task.turn.flat.channel
	pass := func(peer int, send bool, data memory.Region) error {
		return channel.Exchange(&o.waiter, []transport.Part{{Peer: peer, Send: send, Data: data}})
	}
	own, distance := encodeValue(mine, rank), 1
	var sum V
	var failure error
	for ; rank&distance == 0 && distance < size; distance *= 2 {
		if rank+distance >= size {
			continue
		}
		var next encodedValue
		if err := pass(rank+distance, false, memory.Of(next.head[:])); err != nil {
			return own, err
		}
		if err := next.allocate(); err != nil {
			return own, err
		}
		if err := pass(rank+distance, false, memory.Of(next.body)); err != nil {
			return own, err
		}
		if distance == 1 {
			sum, failure = decodeValue[V](own)
		}
		if failure == nil {
			var value V
			if value, failure = decodeValue[V](next); failure == nil {
				sum = merge(sum, value)
			}
		}
	}
	if failure != nil {
		own = encodeError(failure)
	} else if distance > 1 && rank+1 < size {
		own = encodeValue(sum, rank)
	}
	if rank == 0 {
		return own, nil
	}
	if err := pass(rank-distance, true, memory.Of(own.head[:])); err != nil {
		return own, err
	}
	return own, pass(rank-distance, true, memory.Of(own.body))
}

func (p *encodedValue) broadcast(o *operation) error {
	if err := o.step(newBroadcast(p.head[:], 0)); err != nil {
		return err
	}
	if o.comm.rank != 0 {
		if err := p.allocate(); err != nil {
			return err
		}
	}
	return o.step(newBroadcast(p.body, 0))
}
