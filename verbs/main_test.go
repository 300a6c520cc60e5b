package verbs

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestNames(t *testing.T) {
	assert.Equal(t, "flushed", StatusFlushed.String())
	assert.Equal(t, "transport retries exceeded", StatusRetryExceeded.String())
	assert.Equal(t, "status 99", Status(99).String())
	assert.Equal(t, "device removal", EventDeviceRemoval.String())
	assert.Equal(t, "timewait exit", EventTimewaitExit.String())
	assert.Equal(t, "event 16", EventType(16).String())
	assert.Equal(t, "port error", AsyncPortError.String())
}

func TestNotBuilt(t *testing.T) {
	if built {
		t.Skip("this build has RDMA")
	}
	_, err := Open()
	assert.ErrorIs(t, err, ErrNotBuilt)
	_, err = Devices()
	assert.ErrorIs(t, err, ErrNotBuilt)
	assert.ErrorContains(t, Load(), "CGO_ENABLED=1")
}
