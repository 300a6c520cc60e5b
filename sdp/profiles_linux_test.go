package sdp

import (
	"cmp"
	"os"
	"testing"

	"github.com/sdpnet/sdpnet/internal/devicemodel"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

// chosenProfiles returns the profile that SDP_TEST_PROFILE names, or with "all" every one.
// The default is the one that is least like the fake's other tests.
func chosenProfiles() []devicemodel.Profile {
	name := os.Getenv("SDP_TEST_PROFILE")
	if name == "all" || name == "" && testkit.Long() {
		return devicemodel.All()
	}
	return []devicemodel.Profile{devicemodel.Named(cmp.Or(name, "cxgb4"))}
}

func TestConformanceProfiles(t *testing.T) {
	for _, p := range chosenProfiles() {
		f := fakeSetup{device: fake.Playing(p)}
		t.Run(p.Name, func(t *testing.T) { f.fixture(t, RDMA).conform(t, nil) })
		if !p.IWARP { // which has no rsockets
			t.Run(p.Name+" rsocket", func(t *testing.T) { f.fixture(t, Rsocket).conform(t, nil) })
		}
	}
}
