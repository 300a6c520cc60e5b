//go:build !linux

package provider

import (
	"errors"

	"github.com/sdpnet/sdpnet/verbs"
)

func newSystemChannel(*verbs.Channel) (Channel, error) { return nil, errors.ErrUnsupported }
