package dev.statestore.hook;

import java.lang.invoke.MethodType;
import java.lang.reflect.Field;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.util.Collection;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/** Accesses engine classes by reflection, so that one jar works with every engine version. */
final class Reflection {
    private static final ClassValue<Map<String, Method>> METHODS = new ClassValue<Map<String, Method>>() {
        @Override
        protected Map<String, Method> computeValue(Class<?> type) {
            return new ConcurrentHashMap<>();
        }
    };

    private Reflection() {}

    /**
     * Calls the method {@code name} of {@code target}, or the static method if {@code target} is a class. An overload
     * is selected by the argument count and the type of the first argument, and is then cached by class and name.
     */
    static Object callMethod(Object target, String name, Object... arguments) throws ReflectiveOperationException {
        Class<?> type = target instanceof Class ? (Class<?>) target : target.getClass();
        Method method = METHODS.get(type).computeIfAbsent(name, key -> findMethod(type, name, arguments));
        if (method == null) {
            throw new NoSuchMethodException(type.getName() + "." + name);
        }
        return method.invoke(target, arguments);
    }

    /** Prefers a public method. Returns null if no method matches. */
    private static Method findMethod(Class<?> type, String name, Object[] arguments) {
        Method method = selectMethod(type.getMethods(), name, arguments);
        for (Class<?> owner = type; method == null && owner != null; owner = owner.getSuperclass()) {
            method = selectMethod(owner.getDeclaredMethods(), name, arguments);
        }
        if (method != null && !Modifier.isPublic(method.getModifiers() & method.getDeclaringClass().getModifiers())) {
            method.setAccessible(true);
        }
        return method;
    }

    private static Method selectMethod(Method[] methods, String name, Object[] arguments) {
        Method selected = null;
        for (Method method : methods) {
            if (method.getName().equals(name) && acceptsArguments(method, arguments)) {
                selected = method;
            }
        }
        return selected;
    }

    private static boolean acceptsArguments(Method method, Object[] arguments) {
        Class<?>[] types = method.getParameterTypes();
        return types.length == arguments.length && (types.length == 0 || arguments[0] == null
                || MethodType.methodType(types[0]).wrap().returnType().isInstance(arguments[0]));
    }

    /** Calls {@link #callMethod} for a method that returns a collection. */
    static Collection<?> callForCollection(Object target, String name) throws ReflectiveOperationException {
        return (Collection<?>) callMethod(target, name);
    }

    /** Calls each of the methods {@code names}, without arguments, on the result of the previous one. */
    static Object callChain(Object target, String... names) throws ReflectiveOperationException {
        for (String name : names) {
            target = callMethod(target, name);
        }
        return target;
    }

    static Object getField(Object target, String name) throws ReflectiveOperationException {
        return findField(target, name).get(target);
    }

    static void setField(Object target, String name, Object value) throws ReflectiveOperationException {
        findField(target, name).set(target, value);
    }

    private static Field findField(Object target, String name) throws NoSuchFieldException {
        for (Class<?> type = target.getClass(); type != null; type = type.getSuperclass()) {
            for (Field field : type.getDeclaredFields()) {
                if (field.getName().equals(name)) {
                    field.setAccessible(true);
                    return field;
                }
            }
        }
        throw new NoSuchFieldException(name);
    }

    /** Loads the class {@code name} with the class loader of {@code engineObject}. */
    static Class<?> loadEngineClass(Object engineObject, String name) throws ClassNotFoundException {
        return Class.forName(name, true, engineObject.getClass().getClassLoader());
    }

    /** Loads the class {@code name} below {@code org.apache.flink.runtime}. */
    static Class<?> loadFlinkClass(Object flinkObject, String name) throws ClassNotFoundException {
        return loadEngineClass(flinkObject, "org.apache.flink.runtime." + name);
    }

    /**
     * Returns whether {@code failure} means that a class or a member of the engine is missing or has another type. An
     * exception that a called method threw does not.
     */
    static boolean isIncompatibility(Throwable failure) {
        return failure instanceof ReflectiveOperationException && !(failure instanceof InvocationTargetException)
                || failure instanceof LinkageError
                || failure instanceof ClassCastException
                || failure instanceof IllegalArgumentException;
    }

    /** Returns the exception that a called method threw, or {@code failure} itself if reflection failed. */
    static Throwable unwrap(Throwable failure) {
        return failure instanceof InvocationTargetException ? failure.getCause() : failure;
    }
}
