// Package config resolves settings: an option beats the environment, which beats the build.
package config

import (
	"errors"
	"fmt"
	"time"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/buildtags"
	"github.com/gpucomm/gpucomm/internal/setting"
	"github.com/gpucomm/gpucomm/staging"
)

// Setting is comm.Setting.
type Setting struct{ Name, Value, Source string }

// Settings are the resolved values. A rank replaces some by the most cautious of all ranks'.
type Settings struct {
	Awareness, Transport, Backend string
	StagingLimit, UnmatchedLimit  int
	StallWarning                  time.Duration
	MPILibrary, NCCLLibrary       string
	TracePath                     string
	Reproducible                  bool

	OpenDevice func(localRank int) (*device.Device, error)
	MPIComm    *int

	List []Setting
}

// Options are what a program has set.
type Options struct {
	Values     map[string]string // by the name of the environment variable
	OpenDevice func(localRank int) (*device.Device, error)
	MPIComm    *int
}

// The values of EnvGPUAware, EnvTransport and EnvDevice. Package comm documents them.
const (
	AwareAuto        = "auto"
	AwareAll         = "all"
	AwareNoReduceOps = "no_reduce_ops"
	AwareNo          = "no"

	TransportAuto = "auto"
	TransportSHM  = "shm"
	TransportMPI  = "mpi"
	TransportNCCL = "nccl"

	BackendCUDA = "cuda"
	BackendSim  = "sim"
)

// The environment variables.
const (
	EnvGPUAware       = "GPUCOMM_GPU_AWARE"
	EnvTransport      = "GPUCOMM_TRANSPORT"
	EnvDevice         = "GPUCOMM_DEVICE"
	EnvStagingLimit   = "GPUCOMM_STAGING_LIMIT"
	EnvUnmatchedLimit = "GPUCOMM_UNMATCHED_LIMIT"
	EnvStallWarning   = "GPUCOMM_STALL_WARNING"
	EnvReproducible   = "GPUCOMM_REPRODUCIBLE"
	EnvMPILibrary     = "GPUCOMM_MPI_LIBRARY"
	EnvNCCLLibrary    = "GPUCOMM_NCCL_LIBRARY"
	EnvTrace          = "GPUCOMM_TRACE"
)

// Awarenesses runs from the boldest to the most cautious.
var Awarenesses = []string{AwareAll, AwareAuto, AwareNoReduceOps, AwareNo}

// Resolve applies options, then the environment, then the build, then defaults.
func Resolve(options Options) (Settings, error) {
	s := Settings{OpenDevice: options.OpenDevice, MPIComm: options.MPIComm}
	var errs []error
	set := func(name string, fallback Setting, parse parser) {
		chosen := Setting{name, fallback.Value, fallback.Source}
		if value, ok := options.Values[name]; ok {
			chosen.Value, chosen.Source = value, "option"
		} else if value := lookupSetting(name); value != "" {
			chosen.Value, chosen.Source = value, "environment"
		}
		value, err := parse(chosen.Value)
		if err != nil {
			errs = append(errs, fmt.Errorf("%s is %q (from the %s), but %w", name, chosen.Value, chosen.Source, err))
		}
		chosen.Value = value
		s.List = append(s.List, chosen)
	}
	set(EnvGPUAware, built(buildtags.GPUAware(), "build tag", AwareAuto), oneOf(&s.Awareness, AwareAuto, AwareAll, AwareNoReduceOps, AwareNo))
	set(EnvTransport, standard(TransportAuto), oneOf(&s.Transport, TransportAuto, TransportSHM, TransportMPI, TransportNCCL))
	set(EnvDevice, standard(BackendCUDA), oneOf(&s.Backend, BackendCUDA, BackendSim))
	set(EnvStagingLimit, standard(setting.FormatSize(staging.DefaultLimit)), size(&s.StagingLimit, staging.MinLimit))
	set(EnvUnmatchedLimit, standard("256MiB"), size(&s.UnmatchedLimit, 1<<20))
	set(EnvStallWarning, standard("60s"), duration(&s.StallWarning))
	set(EnvReproducible, standard("no"), boolean(&s.Reproducible))
	set(EnvMPILibrary, built(buildtags.MPILibrary, "build", ""), text(&s.MPILibrary))
	set(EnvNCCLLibrary, built(buildtags.NCCLLibrary, "build", ""), text(&s.NCCLLibrary))
	set(EnvTrace, standard(""), text(&s.TracePath))
	return s, errors.Join(append(errs, checkVariableNames(s.List)...)...)
}

func standard(value string) Setting { return Setting{Value: value, Source: "default"} }

// built is the value that the build chose, if it did.
func built(value, source, otherwise string) Setting {
	if value == "" {
		return standard(otherwise)
	}
	return Setting{Value: value, Source: source}
}

// parser stores a setting's value, and returns it in its usual spelling.
type parser func(value string) (string, error)

func oneOf(into *string, choices ...string) parser {
	return func(value string) (_ string, err error) {
		*into, err = setting.OneOf(value, choices...)
		return *into, err
	}
}

func boolean(into *bool) parser {
	return func(value string) (_ string, err error) {
		if *into, err = setting.Bool(value); *into {
			return "yes", err
		}
		return "no", err
	}
}

func text(into *string) parser {
	return func(value string) (string, error) {
		*into = value
		return value, nil
	}
}

func duration(into *time.Duration) parser {
	return func(value string) (_ string, err error) {
		if *into, err = setting.Duration(value); *into == 0 {
			return "off", err
		}
		return into.String(), err
	}
}

func size(into *int, least int) parser {
	return func(value string) (_ string, err error) {
		*into, err = setting.Size(value, least)
		return setting.FormatSize(*into), err
	}
}

// Override records that another rank's value has replaced this rank's, if differs is true.
func (s *Settings) Override(name, value string, differs bool) {
	for i := range s.List {
		if differs && s.List[i].Name == name {
			s.List[i].Value, s.List[i].Source = value, "another rank"
		}
	}
}
