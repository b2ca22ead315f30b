package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.loadEngineClass;

import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Proxy;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;

/** Callbacks for a Spark executor. After any failure, Spark continues as it would without the hook. */
public final class SparkExecutorHook {
    private SparkExecutorHook() {}

    /** Replaces {@code fileSystem.copyToLocalFile(source, destination)}. Throws only what that call throws. */
    public static void copyToLocalFile(Object fileSystem, Object source, Object destination) throws Throwable {
        Path file = null;
        try {
            file = Paths.get((URI) callMethod(destination, "toUri"));
            if (Agent.cache.serveFile(source.toString(), Cache.UNKNOWN_SIZE, file,
                    () -> Thread.currentThread().isInterrupted())) {
                return;
            }
        } catch (Throwable failure) {
            Agent.status.recordError("could not use the cache: " + failure);
        }
        try {
            loadEngineClass(source, "org.apache.hadoop.fs.FileSystem")
                    .getMethod("copyToLocalFile", source.getClass(), destination.getClass())
                    .invoke(fileSystem, source, destination);
        } catch (InvocationTargetException failure) {
            throw failure.getCause();
        }
        if (file != null && Files.exists(file)) {
            Agent.status.recordBytes(Status.Outcome.MISSED, file.toFile().length());
        }
    }

    /**
     * Converts SIGTERM to SIGPWR, which decommissions the executor. An executor that shuts down on SIGTERM keeps
     * failing the tasks that it receives, until the query fails. Decommissioning prevents that, but Spark triggers it
     * from a script that some images lack.
     */
    static void installTerminationHandler() throws ReflectiveOperationException {
        Class<?> signalType = Class.forName("sun.misc.Signal");
        Class<?> handlerType = Class.forName("sun.misc.SignalHandler");
        Object decommissionSignal = signalType.getConstructor(String.class).newInstance("PWR");
        Object[] previousHandler = new Object[1];
        Object handler = Proxy.newProxyInstance(null, new Class<?>[] {handlerType}, (proxy, method, arguments) -> {
            try {
                return signalType.getMethod("raise", signalType).invoke(null, decommissionSignal);
            } catch (InvocationTargetException decommissioningDisabled) {
                return method.invoke(previousHandler[0], arguments);
            }
        });
        Object terminationSignal = signalType.getConstructor(String.class).newInstance("TERM");
        previousHandler[0] = signalType.getMethod("handle", signalType, handlerType)
                .invoke(null, terminationSignal, handler);
    }
}
