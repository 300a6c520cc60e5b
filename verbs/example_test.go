package verbs_test

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/verbs"
)

func ExampleDevices() {
	devices, err := verbs.Devices()
	if err != nil {
		fmt.Println(err) // says what is missing, and the command that fixes it
	}
	for _, d := range devices {
		for _, p := range d.Ports {
			fmt.Println(d.Name, d.Driver, p.State, p.Interface, p.Addrs, "inline:", d.Inline)
		}
	}
}

// Ask which device reaches an address: the first step of every connection.
func ExampleOpen() {
	m, err := verbs.Open()
	if err != nil {
		fmt.Println(err)
		return
	}
	defer func() { _ = m.Close() }()
	id, err := m.NewID()
	if err != nil {
		fmt.Println(err)
		return
	}
	defer func() { _ = id.Close() }()

	if err := id.ResolveAddr(netip.AddrPort{}, netip.MustParseAddrPort("192.0.2.1:7471"), time.Second); err != nil {
		fmt.Println(err)
		return
	}
	switch event, err := m.Next(); {
	case err != nil:
		fmt.Println(err)
	case event.Type == verbs.EventAddrResolved:
		fmt.Println("through", id.Device().Name(), "from", id.LocalAddr().Addr())
	default:
		fmt.Println(event.Type, event.Code)
	}
}

func ExampleStatus() {
	failed := verbs.Completion{ID: 7, Status: verbs.StatusRetryExceeded}
	fmt.Printf("request %d: %v\n", failed.ID, failed.Status)
	// Output: request 7: transport retries exceeded
}
