package cm

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const goldenReject = "SDPN\x07\x01"

func TestGoldenReject(t *testing.T) {
	assert.Equal(t, []byte(goldenReject), NoMemory.Bytes())
	assert.Equal(t, []Reason{1, 2, 3, 4, 5, 6, 7, 8},
		[]Reason{ProbeAnswered, BadVersion, BadHello, NotOffered, BacklogFull, TooManyConns, NoMemory, NoResources})
}

func FuzzReject(f *testing.F) {
	f.Add([]byte(goldenReject))
	f.Add([]byte("SDPN\x00\x01"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if reason, ok := ParseReject(data); ok {
			require.Equal(t, data[:5], reason.Bytes()[:5])
		}
	})
}
