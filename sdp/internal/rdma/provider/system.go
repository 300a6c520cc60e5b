package provider

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"github.com/sdpnet/sdpnet/verbs"
)

const deviceClass = "/sys/class/infiniband"

// System is this machine's real RDMA stack.
func System() Host { return systemHost{} }

// Each wrapper is one pointer, so it goes into an interface without allocating
// and two wrappers of one object are equal. Queues, regions and watchers need none.
type (
	systemHost    struct{}
	systemManager struct{ *verbs.Manager }
	systemID      struct{ *verbs.ID }
	systemDevice  struct{ *verbs.Device }
	systemPD      struct{ *verbs.PD }
)

// orNil keeps a failed constructor's nil pointer out of the interface I.
func orNil[I any](made I, err error) (I, error) {
	if err != nil {
		var none I
		return none, err
	}
	return made, nil
}

func (systemHost) IsLoopback(a netip.Addr) bool { return a.IsLoopback() }

func (systemHost) Open() (Manager, error) {
	m, err := verbs.Open()
	return orNil[Manager](systemManager{m}, err)
}

// Devices avoids verbs.Devices, which makes a queue pair on each.
func (systemHost) Devices() (names []string, err error) {
	m, err := verbs.Open()
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(deviceClass)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, errors.Join(err, m.Close())
}

func (m systemManager) NewID() (ID, error) {
	id, err := m.Manager.NewID()
	return wrapID(id), err
}

func (m systemManager) Next() (Event, error) {
	e, err := m.Manager.Next()
	return Event{Type: e.Type, ID: wrapID(e.ID), Listener: wrapID(e.Listener), Code: e.Code, PrivateData: e.PrivateData}, err
}

func wrapID(id *verbs.ID) ID {
	if id == nil {
		return nil
	}
	return systemID{id}
}

func (id systemID) Device() Device {
	if d := id.ID.Device(); d != nil {
		return systemDevice{d}
	}
	return nil
}

func (id systemID) CopyRoute(from ID, maxMTU int) error {
	other, ok := from.(systemID)
	if !ok {
		return fmt.Errorf("copy the route of %T: %w", from, syscall.EINVAL)
	}
	return id.ID.CopyRoute(other.ID, maxMTU)
}

func (id systemID) Migrate(to Manager) error {
	m, ok := to.(systemManager)
	if !ok {
		return fmt.Errorf("move an id to %T: %w", to, syscall.EINVAL)
	}
	return id.ID.Migrate(m.Manager)
}

func (id systemID) NewQP(pd PD, cq CQ, config verbs.QPConfig) (QP, error) {
	realPD, okPD := pd.(systemPD)
	realCQ, okCQ := cq.(*verbs.CQ)
	if !okPD || !okCQ {
		return nil, fmt.Errorf("make a queue pair from %T and %T: %w", pd, cq, syscall.EINVAL)
	}
	return orNil[QP](id.ID.NewQP(realPD.PD, realCQ, config))
}

func (d systemDevice) NewPD() (PD, error) {
	pd, err := d.Device.NewPD()
	return orNil[PD](systemPD{pd}, err)
}

func (d systemDevice) NewChannel() (Channel, error) {
	c, err := d.Device.NewChannel()
	if err != nil {
		return nil, err
	}
	return newSystemChannel(c)
}

func (d systemDevice) Watch() (Watcher, error) { return orNil[Watcher](d.Device.Watch()) }

func (pd systemPD) Register(mem []byte, access verbs.Access) (MR, error) {
	return orNil[MR](pd.PD.Register(mem, access))
}
