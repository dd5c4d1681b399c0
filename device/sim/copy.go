package sim

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/gpucomm/gpucomm/device/driver"
)

var errOverlap = errors.New("an output partly overlaps an input")

// side is one end of a copy: a device address, or else a host pointer.
type side struct {
	isHost bool
	host   unsafe.Pointer
	device uintptr
}

func (s *stream) Copy(dst, src uintptr, shape driver.Rows) error {
	return s.copy(callCopy, side{device: dst}, side{device: src}, shape)
}

func (s *stream) Upload(dst uintptr, src unsafe.Pointer, shape driver.Rows) error {
	return s.copy(callUpload, side{device: dst}, side{isHost: true, host: src}, shape)
}

func (s *stream) Download(dst unsafe.Pointer, src uintptr, shape driver.Rows) error {
	return s.copy(callDownload, side{isHost: true, host: dst}, side{device: src}, shape)
}

func (s *stream) copy(call Call, to, from side, shape driver.Rows) error {
	return s.do(call, func() error {
		c, bytes := s.context, product(shape.Count, shape.Width)
		if bytes == maxBytes {
			return fmt.Errorf("%d rows of %d bytes are not a valid shape", shape.Count, shape.Width)
		}
		if bytes == 0 {
			return nil
		}
		if err := s.makeRoom(); err != nil {
			return err
		}
		dst, err := c.resolveSide(to, shape, shape.DstStride)
		if err != nil {
			return fmt.Errorf("dst: %w", err)
		}
		src, err := c.resolveSide(from, shape, shape.SrcStride)
		if err != nil {
			return fmt.Errorf("src: %w", err)
		}
		if dst.overlapsPartly(&src, bytes) {
			return errOverlap
		}
		c.operands = append(c.operands, dst, src)
		c.counters.Copies++
		c.counters.moved(c.operands[:1], c.operands[1:], bytes)
		s.push(work{call: call, n: bytes})
		if dst.region != nil && src.region != nil {
			return nil
		}

		if s.capture != nil {
			return s.capture.invalidate(call)
		}
		c.counters.Syncs++
		for end := s.end; !end.reached() && end.queue.uploaded != end.ticket; {
			c.progress.Wait()
		}
		return c.usable()
	})
}

func (c *context) resolveSide(at side, shape driver.Rows, stride int) (span, error) {
	v := driver.View{Ptr: at.device}
	if shape.Count > 1 {
		v.Width, v.Stride = shape.Width, stride
	}
	if at.isHost {
		return c.resolveHost(at.host, v, shape.Count*shape.Width)
	}
	return c.resolve(v, shape.Count*shape.Width)
}
