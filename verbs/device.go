package verbs

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
)

// A Device is an open RDMA device, as given by [ID.Device]. Everything made on it must
// be closed before the last id that is bound to it.
type Device struct {
	context handle // librdmacm's, shared by the whole process
	info    contextInfo
	attr    deviceAttr
	inline  *inlineSizer
	spacer  *spacer
	err     error // why it never was usable

	cmdFile  fileID
	sysEntry os.FileInfo
	removed  atomic.Bool
	watched  atomic.Bool

	users int // ids and other objects; guarded by contexts.mu
}

// Name is the kernel's name for the device.
func (d *Device) Name() string { return d.info.name }

// IWARP reports whether the device is iWARP, as opposed to InfiniBand or RoCE.
func (d *Device) IWARP() bool { return d.info.iwarp }

// Software reports whether the device is Soft-RoCE or software iWARP, whose work the kernel
// does on the host's own processors.
func (d *Device) Software() bool {
	return d.attr.vendor == vendorSoftRoCE || d.attr.vendor == vendorSoftIWARP
}

// Vectors is the number of completion vectors, at least 1.
func (d *Device) Vectors() int { return d.info.vectors }

// An object is a libibverbs object, such as a PD or a CQ. It counts as a user of its
// device until it is destroyed.
type object struct {
	device *Device
	mu     sync.RWMutex // held for reading while another object is made from this one
	handle handle
}

// destroy frees the object. If something made from it is still open, the error wraps
// EBUSY and the object stays open.
func (o *object) destroy(op string, destroy func(handle) error) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.handle == 0 {
		return os.ErrClosed
	}
	err := destroy(o.handle)
	if errors.Is(err, syscall.EBUSY) {
		return opError(op, err)
	}
	o.handle = 0
	o.device.release()
	if errors.Is(err, syscall.EIO) {
		return nil // the device is gone, and the kernel has destroyed it for us
	}
	return opError(op, err)
}

// create makes the object, on a device that is still in use.
func (o *object) create(d *Device, create func() (handle, error)) (err error) {
	if err := d.retain(); err != nil {
		return err
	}
	o.device = d
	if o.handle, err = create(); err != nil {
		d.release()
	}
	return err
}

// A Watcher reports a device's asynchronous events. Soft-RoCE announces its
// removal only to ids, not here.
type Watcher struct {
	device *Device
	events *eventSource[AsyncEvent]
}

// Watch subscribes to the device's asynchronous events. A device can have only
// one watcher at a time.
func (d *Device) Watch() (*Watcher, error) {
	op := "watch " + d.Name()
	if err := d.retain(); err != nil {
		return nil, opError(op, err)
	}
	if d.watched.Swap(true) {
		d.release()
		return nil, fmt.Errorf("%s: it has a watcher already: %w", op, syscall.EBUSY)
	}
	events, err := newEventSource(d.info.asyncFD, func() (AsyncEvent, error) { return sysAsyncEvent(d.context) })
	if err != nil {
		d.watched.Store(false)
		d.release()
		return nil, opError(op, err)
	}
	return &Watcher{device: d, events: events}, nil
}

// Next parks until there is an event. After Close it returns [os.ErrClosed]; any
// other error means that the device is gone.
func (w *Watcher) Next() (AsyncEvent, error) { return w.events.next("read device events") }

// Close stops the watcher and wakes Next.
func (w *Watcher) Close() error {
	if err := w.events.close(); err != nil {
		return err
	}
	w.device.watched.Store(false)
	w.device.release()
	return nil
}
