//go:build nocuda

package cuda

import (
	"errors"

	"github.com/gpucomm/gpucomm/device"
)

var errLeftOut = unavailable(errors.New("the program was built with the tag nocuda"))

// Count fails in this build.
func Count() (int, error) { return 0, errLeftOut }

// Open fails in this build.
func Open(int) (*device.Device, error) { return nil, errLeftOut }

// WrapContext fails in this build.
func WrapContext(uintptr) (*device.Device, error) { return nil, errLeftOut }

// Current fails in this build.
func Current() (*device.Device, error) { return nil, errLeftOut }

// WrapStream fails in this build.
func WrapStream(*device.Device, uintptr) (*device.Stream, error) { return nil, errLeftOut }

// Bind does nothing in this build, where every device is of another back end.
func Bind(*device.Device) (release func(), err error) { return func() {}, nil }

// BindRelaxed does nothing in this build, like [Bind].
func BindRelaxed(d *device.Device) (release func(), err error) { return Bind(d) }

// Module cannot be made in this build.
type Module struct{}

// LoadModule fails in this build.
func LoadModule(*device.Device, string) (*Module, error) { return nil, errLeftOut }

// Close fails in this build.
func (*Module) Close() error { return errLeftOut }

// Kernel cannot be made in this build.
type Kernel[Params any] struct{}

// NewKernel fails in this build.
func NewKernel[Params any](*Module, string) (*Kernel[Params], error) { return nil, errLeftOut }

// Launch fails in this build.
func (*Kernel[Params]) Launch(*device.Stream, Grid, Params) error { return errLeftOut }
